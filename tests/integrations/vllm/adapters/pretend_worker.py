"""Builds models as a vLLM worker on the named card would, with no device and no weights.

Each line of the input is a JSON object, with the `arguments` of `vllm serve` and an `environment`. It gets a line of
output with the plugin's counts. A model is built in a process of its own, which is forked once vLLM is imported. Only
the device, its libraries and the other ranks are made up: vLLM itself reads the config and picks each kernel.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tilestep.harness.explain.cards import card_named
from tilestep.integrations.common.patches import find
from tilestep.integrations.vllm import describe, plugin, symbols
from tilestep.integrations.vllm.copies import copy_of
from tilestep.integrations.vllm.linears import kernel_of
from tilestep.integrations.vllm.moe import qwen4
from tilestep.integrations.vllm.twins import twin_of

os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
runpy.run_path(str(Path(__file__).parents[1] / "engine" / "avx2_only" / "sitecustomize.py"))

LIBRARIES = ("_C_stable_libtorch", "_moe_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3)))
LIBRARIES += ("models.qwen4_exp.nvidia.ops.cute_dsl.hc_up_gate_mix_small_m",)
# What vLLM asks its CUDA library, and the oldest architecture for which the answer is yes.
QUESTIONS = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}


def pretend_to_have(target):
    sys.modules.update({f"vllm.{name}": mock.MagicMock() for name in LIBRARIES})
    major, minor = divmod(target.arch, 10)
    card = SimpleNamespace(name=target.name, major=major, minor=minor, total_memory=2**40)
    card.multi_processor_count = target.cores
    vars(torch.cuda).update(
        get_device_capability=lambda *_: (major, minor), get_device_name=lambda *_: target.name,
        get_device_properties=lambda *_: card, current_device=lambda: "cpu", Stream=mock.MagicMock,
        Event=mock.MagicMock,
    )  # fmt: skip
    torch.accelerator.current_device_index = lambda: 0
    platforms = importlib.import_module("vllm.platforms")
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    platforms._current_platform = None
    type(platforms.current_platform).device_count = classmethod(lambda _: 8)
    for question, oldest in QUESTIONS.items():
        setattr(torch.ops._C, question, lambda capability, oldest=oldest: capability >= oldest)


def pretend_to_be_rank_0(parallel):
    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tensor, "_ETP": tensor, "_DP": data, **dict.fromkeys(("_WORLD", "_EP", "_EPLB"), tensor * data)}
    for name, size in {**dict.fromkeys(("_PP", "_PP_SINGLE_STAGE", "_DCP", "_PCP"), 1), **sizes}.items():
        group = mock.MagicMock(world_size=size, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
        group.device_group.size.return_value, group.device_group.rank.return_value = size, 0
        setattr(find("vllm.distributed:parallel_state"), name, group)


class OnTheHost(torch.overrides.TorchFunctionMode):
    """Puts every new tensor on the CPU, where memory that is never written costs nothing. Experts get no storage."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {**(keywords or {}), **({"device": "cpu"} if keywords and "device" in keywords else {})}
        if function in (torch.empty, torch.zeros, torch.ones):
            shape = function(*arguments, **{**keywords, "device": "meta"})
            if shape.ndim > 2 and shape.numel() > 2**20:
                return shape
        return function(*arguments, **keywords)


def build(engine, model_config):
    """Also lay out the linear layers whose kernels we can follow, since we look at those again after loading."""
    with OnTheHost():
        model = symbols.BUILD_MODEL.get()(engine, model_config=model_config)
        for layer in model.modules():
            is_linear = isinstance(layer, find("vllm.model_executor.layers.linear:LinearBase"))
            if copy := copy_of(layer):  # With no storage, since nothing was loaded.
                twin = twin_of(layer)
                vars(twin)["_parameters"] = {name: each.data.to("meta") for name, each in layer.named_parameters()}
                copy.fill(twin)
            elif is_linear and any(kind.is_class_of(kernel_of(layer)) for kind in symbols.LINEAR_KERNELS):
                layer.quant_method.process_weights_after_loading(layer)
    return model


def load(arguments):
    options = find("vllm.engine.arg_utils:EngineArgs")
    parser = options.add_cli_args(find("vllm.utils.argparse_utils:FlexibleArgumentParser")())
    given = parser.parse_args(["--model", *arguments, "--skip-tokenizer-init", "--max-model-len", "128"])
    with mock.patch("vllm.utils.flashinfer.has_flashinfer", lambda: True):  # A full install's default passes.
        engine = options.from_cli_args(given).create_engine_config()
    pretend_to_be_rank_0(engine.parallel_config)
    torch.set_default_dtype(engine.model_config.dtype)
    with symbols.SET_CONFIG.get()(engine):
        model = build(engine, engine.model_config)
        if speculation := engine.speculative_config:
            drafter = build(engine, speculation.draft_model_config)
            head, copy = getattr(model, "language_model", model).lm_head, speculation.draft_lm_head_quantization
            with (  # Both would run kernels.
                mock.patch("tilestep.integrations.vllm.draft.DraftHead"),
                mock.patch("vllm.v1.worker.gpu.spec_decode.eagle.utils.quantized_lm_head_copy", lambda *_: head),
            ):
                symbols.SHARE_HEAD.get()(drafter, head, copy)
        plugin.count_loaded_layers(engine)
    return plugin.counts()


def main():
    target = card_named(sys.argv[1]).target
    os.environ["VLLM_TARGET_DEVICE"] = "cuda" if target else "cpu"
    if target:
        pretend_to_have(target)
    describe.kernel_target = lambda *_: target
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
    for module in ("engine.arg_utils", "models.qwen3_5", "model_executor.model_loader.utils"):
        importlib.import_module(f"vllm.{module}")
    plugin.find_mismatches(list(plugin._PARTS), plugin.Settings())  # It imports what the plugin needs.
    if target:  # A layer looks its operators up as it is built. Any sooner, an import would try to describe them.
        answers = {question: getattr(torch.ops._C, question) for question in QUESTIONS}
        vars(torch.ops).update(_C=mock.MagicMock(**answers), _moe_C=mock.MagicMock())
    for job in map(json.loads, sys.stdin):
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                print("RESULT", json.dumps(f"the worker ended with the status {status}"), flush=True)
            continue
        try:
            os.environ.update(job["environment"])
            plugin.register()
            if "moe" in plugin._on:
                qwen4.install(plugin.read_settings(), plugin._on["moe"])
            result = load(job["arguments"])
        except BaseException:
            result = traceback.format_exc()
        print("RESULT", json.dumps(result), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main()
