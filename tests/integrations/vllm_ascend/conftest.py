"""The real vLLM Ascend, with its platform, patches and worker class. Its Triton kernels and ours are interpreted."""

import logging
import os
from contextlib import chdir
from unittest import mock

import device_libraries
import pytest
import torch

from tilestep.integrations.common.patches import find
from tilestep.integrations.vllm import plugin, register
from tilestep.integrations.vllm.counting import logger, tally
from tilestep.integrations.vllm_ascend import worker as our_worker

# With no device visible, vLLM keeps Triton although that has no driver. We leave vLLM Ascend's general plugins out.
os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_PLUGINS="ascend,tilestep", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", TILESTEP_VLLM="")
device_libraries.install()
type(find("vllm.platforms:current_platform")).dispatch_key = "CPU"  # vLLM registers its custom ops for this.
find("vllm_ascend:_ensure_global_patch")()  # Those plugins all begin with this.

W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head", "re:.*linear_attn.*", "re:.*mlp.gate"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel", "dynamic": False},
            "input_activations": {
                "type": "int",
                "num_bits": 8,
                "symmetric": True,
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
}
MODEL = {
    "architectures": ["Qwen3NextForCausalLM"], "hidden_size": 64, "num_hidden_layers": 4, "vocab_size": 128,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 256,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 32,
    "dtype": "bfloat16", "quantization_config": W8A8,
}  # fmt: skip


@pytest.fixture(scope="session")
def rank(tmp_path_factory):
    """One rank's real worker, in the wrapper that an executor makes. Its device and its model runner are left out."""
    folder, distributed = tmp_path_factory.mktemp("model"), find("vllm.distributed")
    find("transformers:AutoConfig").for_model("qwen3_next", **MODEL).save_pretrained(folder)
    arguments = find("vllm.engine.arg_utils:EngineArgs")(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_num_batched_tokens=256, max_num_seqs=8,
        additional_config={"ascend_log_path": str(folder)},
    )  # fmt: skip
    # vLLM would inspect the model's class in a child process, which has none of the stand-ins.
    inspecting = mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
    # It caches what it finds, and vLLM Ascend makes folders in the current one.
    with (
        device_libraries.OnTheHost(),
        inspecting,
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder)),
        chdir(folder),
    ):
        config, wrapper = arguments.create_engine_config(), find("vllm.v1.worker.worker_base:WorkerWrapperBase")()
        wrapper.init_worker([{"vllm_config": config, "local_rank": 0, "rank": 0, "distributed_init_method": ""}])
        with find("vllm.config:set_current_vllm_config")(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1, backend="gloo")
            find("vllm_ascend.distributed.parallel_state:init_ascend_model_parallel")(config.parallel_config)
            with mock.patch.object(type(wrapper.worker), "init_device"):
                yield wrapper


@pytest.fixture
def engine(rank):
    rank.worker.vllm_config.compilation_config.static_forward_context.clear()
    return rank.worker.vllm_config


@pytest.fixture
def start(rank, engine, monkeypatch, caplog):
    """Loads the plugin and starts the worker. It returns a function that ends the loading, by making the caches."""
    monkeypatch.setattr("vllm.envs.environment_variables", dict(find("vllm.envs:environment_variables")))
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(our_worker, "publish", mock.Mock())
    caplog.set_level(logging.INFO, logger.name)
    tally.__init__("vLLM", logger=logger)
    torch.manual_seed(0)

    def finish(block_tables=None):
        rank.worker.model_runner = mock.MagicMock(block_tables=block_tables, speculator=None)
        rank.initialize_from_config([find("vllm.v1.kv_cache_interface:KVCacheConfig")(1, [], [])])

    def start(parts):
        monkeypatch.setenv("TILESTEP_VLLM", parts)
        register()
        rank.init_device()
        return finish

    yield start
    while plugin._hooks:
        plugin._hooks.popitem()[1].close()


@pytest.fixture
def warnings(caplog):
    ours = logger.name, logging.WARNING
    return lambda: [record.getMessage() for record in caplog.records if (record.name, record.levelno) == ours]
