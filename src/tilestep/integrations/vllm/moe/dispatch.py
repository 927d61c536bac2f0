"""Our exchange of tokens in the place of vLLM's all-to-all, under data and expert parallelism."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from tilestep.integrations.common.experts import Experts
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.weights import ExpertWeights

LAYERS = "dispatch_layers"
_LEAST_CAPACITY = 256
_DEFAULT_TIMEOUT = 600  # That of vLLM's device groups. A rank may wait while another compiles.
_in_use: "WeakSet[ExpertParallelMoE]" = WeakSet()


def install(settings: Settings, patches: Patches) -> None:
    """A failed exchange in a replayed graph can only give NaN. So a step's results are released only after a check."""
    for output in [name.get() for name in symbols.STEP_OUTPUTS if settings.fused_mode]:
        patches.after(output, "get_output", lambda _: check_exchanges())  # That method waits for the step's kernels.


def check_exchanges() -> None:
    """Raise if an exchange of this process has failed."""
    for layer in _in_use:
        layer.check()


class Dispatch:
    """One layer's exchange, to which each rank brings its own tokens, and from which it gets their routed sum."""

    def __init__(self, config: Any, experts: Experts, settings: Settings) -> None:
        engine = symbols.CURRENT_CONFIG.get()()
        self._options = {
            "num_experts": config.num_experts,
            "top_k": config.experts_per_token,
            # A larger batch takes ALLTOALL, which cannot be captured.
            "max_decode_tokens": max(engine.compilation_config.max_cudagraph_capture_size or 0, _LEAST_CAPACITY),
            "fused_mode": settings.fused_mode,
            "timeout": engine.parallel_config.distributed_timeout_seconds or _DEFAULT_TIMEOUT,
            **experts.options,
        }
        group = symbols.TP_GROUP.get()()
        # Without sequence parallelism, tensor-parallel ranks hold the same tokens, and vLLM adds their results.
        self._share = (
            (0, 1) if config.moe_parallel_config.is_sequence_parallel else (group.rank_in_group, group.world_size)
        )
        self._context = symbols.FORWARD_CONTEXT.get()
        self._layer: ExpertParallelMoE | None = None

    def run(self, weights: ExpertWeights, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if self._layer is None:  # Every rank makes this first call together, in vLLM's profiling run.
            group = symbols.EP_GROUP.get()().device_group
            self._layer = ExpertParallelMoE(weights, group=group, **self._options)
            self._layer.warmup(x, topk_ids, topk_weights)
            _in_use.add(self._layer)
        self._layer._use(weights)
        rank, size = self._share
        ours = None if size == 1 else torch.arange(len(x), device=x.device) % size == rank
        rows = max(self._context().dp_metadata.local_sizes)
        out, _ = self._layer(x, topk_ids, topk_weights, active_mask=ours, max_rank_tokens=rows)
        choice: Any = self._layer.last_choice
        tally.serve(f"dispatch_{choice.method.value}")
        return out
