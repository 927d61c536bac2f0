"""What a vLLM worker sets up around its MoE layers, for one of two data-parallel ranks: groups, EPLB and a step.

The layers, the routers, the groups and EPLB are vLLM's own. Ranks that share a card, or have none, meet over gloo.
"""

import importlib.util
import os
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
from adapters.moe_layers import BACKEND, DEVICE, ON_CPU, build, load, written
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.eplb import eplb_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from tilestep.integrations.vllm import register

LOGICAL, REDUNDANT = 8, 4
TIMEOUT = 60  # Seconds that a rank waits for the other.
_patches = ExitStack()  # They last as long as the process.


@cache
def start():
    """Collective. Join vLLM's groups to the team's, and load the plugin."""
    os.environ.update(TILESTEP_VLLM="moe", TILESTEP_VLLM_BACKEND=BACKEND, TILESTEP_FUSED_MC2="2")
    if dist.get_backend() == "gloo":
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"  # NCCL refuses two ranks on one card.
    card = 0 if ON_CPU else torch.cuda.current_device()
    distributed.init_distributed_environment(2, dist.get_rank(), local_rank=card, backend=dist.get_backend())
    with set_current_vllm_config(new_config(eplb=True)):
        distributed.initialize_model_parallel(1, 1)
    init_workspace_manager(DEVICE if ON_CPU else torch.device("cuda", card))
    _patches.enter_context(mock.patch.object(eplb_state, "hash_config_cached", str))  # A model's config is its name.
    if ON_CPU:
        _let_eplb_run_on_a_cpu()
    if dist.get_backend() == "gloo":
        _let_vllms_all_to_all_use_gloo()
    register()


def _let_eplb_run_on_a_cpu():
    """There vLLM's router skips the map. So it gets its GPU's kernel, in Triton's interpreter, and idle streams."""
    as_on_a_gpu = importlib.util.module_from_spec(base_router.__spec__)
    with mock.patch.object(current_platform, "is_cuda_alike", lambda: True):
        base_router.__spec__.loader.exec_module(as_on_a_gpu)
    base_router.eplb_map_to_physical_and_record = as_on_a_gpu.eplb_map_to_physical_and_record
    _patches.enter_context(mock.patch("torch.Event", lambda **_: mock.Mock(elapsed_time=lambda end: 0)))
    _patches.enter_context(mock.patch("torch.accelerator.current_stream"))


def _let_vllms_all_to_all_use_gloo():
    """vLLM has these two collectives only for NCCL."""
    group = distributed.get_dp_group()

    def gathered(tensor):
        parts = [None, None]
        dist.all_gather_object(parts, tensor.cpu(), group=group.cpu_group)
        return [part.to(DEVICE) for part in parts]

    group.all_gatherv = lambda tensors, dim, sizes: [torch.cat(gathered(tensor)) for tensor in tensors]
    group.reduce_scatterv = lambda tensor, dim, sizes: sum(gathered(tensor)).split(sizes)[group.rank_in_group]


def new_config(eplb, timeout=TIMEOUT):
    """The fields are set afterwards, since vLLM would refuse EPLB on a CPU, and would look for a second card."""
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = 8  # It only bounds the sizes that are compiled in advance.
    config.compilation_config.mode, config.compilation_config.max_cudagraph_capture_size = 0, 8
    config.compilation_config.fast_moe_cold_start = False  # With it, a step would have to call every layer in turn.
    parallel = config.parallel_config
    parallel.data_parallel_size, parallel.data_parallel_rank = 2, dist.get_rank()
    parallel.enable_expert_parallel, parallel.enable_eplb = True, eplb
    parallel.eplb_config.use_async, parallel.eplb_config.communicator = False, "torch_gloo"
    parallel.distributed_timeout_seconds = parallel.cpu_distributed_timeout_seconds = timeout
    return config


def seed_tokens():
    """The ranks draw different tokens, and on the CPU, so that EPLB sees the same load on every device."""
    torch.manual_seed(100 + dist.get_rank())


class OneLayerModel(MixtureOfExperts):
    """A layer, loaded from a checkpoint that both ranks have, and described as EPLB wants a model to be."""

    num_moe_layers = num_expert_groups = 1
    num_logical_experts = num_routed_experts = LOGICAL
    num_redundant_experts, num_physical_experts = REDUNDANT, LOGICAL + REDUNDANT

    def __init__(self, config, kind, seed):
        self.kind = kind
        torch.manual_seed(seed)
        self.checkpoint = written(kind, experts=LOGICAL)
        eplb = {"enable_eplb": True, "num_redundant_experts": REDUNDANT} if config.parallel_config.enable_eplb else {}
        with set_current_vllm_config(config), DEVICE:
            self.layer = load(build(config, kind, experts=LOGICAL, **eplb), self.checkpoint)
        self.moe_layers = [self.layer]


class Engine:
    """Collective. One model for each kind of checkpoint, as a target and its drafter are two models to EPLB."""

    def __init__(self, *kinds, eplb=False, timeout=TIMEOUT):
        start()
        self.config = new_config(eplb, timeout)
        self.models = [OneLayerModel(self.config, kind, seed) for seed, kind in enumerate(kinds)]
        self.eplb = eplb_state.EplbState(self.config.parallel_config, DEVICE) if eplb else None
        for model in self.models if eplb else ():
            self.eplb.add_model(model, model.kind, model.kind)
        seed_tokens()

    @contextmanager
    def step(self, sizes, is_padding=None):
        """`sizes` holds each rank's number of tokens."""
        tokens, across = sizes[dist.get_rank()], torch.tensor(sizes, dtype=torch.int32)
        for model in self.models if self.eplb else ():
            self.eplb.prepare_forward(model.kind, tokens)
        with torch.inference_mode(), set_forward_context(None, self.config, tokens, across, is_padding=is_padding):
            yield

    def rearrange(self):
        """Let EPLB move the experts by the load that it has seen. Returns each model's logical expert in each slot."""
        self.eplb.step()
        self.eplb.rearrange()
        return [state.physical_to_logical_map[0].tolist() for state in self.eplb.model_states.values()]
