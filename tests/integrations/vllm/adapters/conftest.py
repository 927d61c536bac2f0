"""The plugin inside vLLM's own modules, with no engine. Without a GPU, vLLM takes its CPU platform."""

import functools
import importlib
import inspect
import logging
import os
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters.switching import as_on, take_out
from helpers import ROOT

from tilestep.integrations.common.patches import find, rebind
from tilestep.integrations.vllm import register, symbols
from tilestep.integrations.vllm.counting import logger, tally

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
# Beside DeepGEMM, vLLM would round FP8 scales to powers of two, and its rounding errors would not be the oracle's.
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
if not torch.cuda.is_available():
    # With no device visible, vLLM keeps Triton although that has no driver.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    runpy.run_path(str(ROOT / "tests/integrations/vllm/engine" / "avx2_only" / "sitecustomize.py"))

CONV = "vllm.model_executor.layers.mamba.ops"
CONV_FUNCTIONS = {
    "cuda": (f"{CONV}.causal_conv1d:causal_conv1d_fn", f"{CONV}.causal_conv1d:causal_conv1d_update"),
    "cpu": (f"{CONV}.cpu.causal_conv1d:causal_conv1d_fn_cpu", f"{CONV}.cpu.causal_conv1d:causal_conv1d_update_cpu"),
}

# On its CPU platform, this module would put the CPU's functions in place of its own.
with mock.patch.object(find("vllm.platforms:current_platform"), "is_cpu", lambda: False):
    importlib.import_module(f"{CONV}.causal_conv1d")
for symbol in symbols.TABLE:  # So that each module sees the real platform.
    importlib.import_module(symbol.path.partition(":")[0])


def reporting(function):
    """The same signature, over a body that only returns the arguments that reached it."""

    @functools.wraps(function)
    def report(*arguments, **keywords):
        return SimpleNamespace(given=inspect.signature(function).bind(*arguments, **keywords).arguments)

    return report


@pytest.fixture
def start(monkeypatch, caplog):
    """Loads the plugin, and takes it out again after the test. Returns vLLM's conv functions as they then are.

    `device` is the kind of platform that the plugin is told of. With `spy`, vLLM's own conv and slot code does not run.
    """
    conv = {path: find(path) for paths in CONV_FUNCTIONS.values() for path in paths}
    monkeypatch.setattr("vllm.envs.environment_variables", dict(find("vllm.envs:environment_variables")))
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    tally.__init__("vLLM", logger=logger)
    torch.manual_seed(0)

    def start(parts="all", device=None, backend="", force="", spy=False):
        for suffix, value in {"": parts, "_BACKEND": backend, "_FORCE_W8A8": force}.items():
            monkeypatch.setenv(f"TILESTEP_VLLM{suffix}", value)
        if spy:
            for function in conv.values():
                rebind(function, reporting(function))
            tables = find("vllm.v1.worker.gpu.block_table:BlockTables")
            monkeypatch.setattr(tables, "compute_slot_mappings", reporting(tables.compute_slot_mappings))
        device = device or find("vllm.platforms:current_platform").device_type
        with as_on(device):
            register()
        prefill, update = map(find, CONV_FUNCTIONS.get(device, CONV_FUNCTIONS["cuda"]))
        return SimpleNamespace(prefill=prefill, update=update)

    yield start
    take_out()
    for path, function in conv.items():
        rebind(find(path), function)


@pytest.fixture
def warnings(caplog):
    ours = logger.name, logging.WARNING
    return lambda: [record.getMessage() for record in caplog.records if (record.name, record.levelno) == ours]


@pytest.fixture(autouse=True)
def unpinned_without_a_gpu(monkeypatch):
    """vLLM stages its metadata in pinned memory, which needs a GPU."""
    if torch.cuda.is_available():
        return

    def plain_buffer(size, dtype):
        tensor = torch.zeros(size, dtype=dtype)
        return SimpleNamespace(cpu=tensor, np=tensor.numpy(), uva=lambda count=None: tensor[:count])

    metadata = importlib.import_module("vllm.v1.attention.backends.utils")
    monkeypatch.setattr(metadata, "PIN_MEMORY", False)
    monkeypatch.setattr(metadata, "np_to_pinned_tensor", torch.from_numpy)
    monkeypatch.setattr(importlib.import_module("vllm.v1.worker.gpu.buffer_utils"), "UvaBuffer", plain_buffer)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    distributed, configs = find("vllm.distributed"), find("vllm.config")
    with configs.set_current_vllm_config(configs.VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('rank')}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    device = torch.device(find("vllm.platforms:current_platform").device_type)
    find("vllm.v1.worker.workspace:init_workspace_manager")(device)
    yield device
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def engine(one_rank):
    """The config under which a model builds its MoE layers."""
    config = find("vllm.config:VllmConfig")()
    config.scheduler_config.max_num_batched_tokens = 16
    config.kernel_config.moe_backend = "auto" if one_rank.type == "cpu" else "triton"
    with find("vllm.config:set_current_vllm_config")(config), one_rank:
        yield config
