"""Which FP8 and 4-bit layers are left to vLLM, and what the log says of them."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from adapters.moe_layers import ON_CPU, build, score
from adapters.published import CHECKPOINTS, packed_config
from formats.test_published_layouts import REFUSED
from vllm import envs
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, fp8
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.platforms import current_platform

from tilestep._runtime.target import Target
from tilestep.formats.schemes import METHODS, read_quantization
from tilestep.integrations.vllm import describe, models

BACKEND = "torch" if ON_CPU else "triton"


@pytest.fixture
def vllm_has_every_kernel(monkeypatch):
    """Every choice of a kernel ends as it does when none is needed: at once, with a placeholder."""
    monkeypatch.setattr(f"{is_requantization_source.__module__}.is_requantization_source", lambda: True)


def is_served(layer):
    return hasattr(layer.routed_experts.quant_method, "_tilestep")


@pytest.mark.parametrize(
    "kind", [*["fp8 by block"] * ON_CPU, "modelopt fp8", "compressed int4", "awq", "mxfp4", "nvfp4"]
)
def test_by_default_a_layer_keeps_vllms_kernel(start, engine, warnings, vllm_has_every_kernel, kind):
    start("moe")
    assert not is_served(build(engine, kind))
    assert len(warnings()) == 1 and f"TILESTEP_VLLM_BACKEND={BACKEND} serves it" in warnings()[0]


@pytest.mark.parametrize(
    ("arch", "group", "width", "experts"),
    [(90, 128, 512, 256), (80, 128, 512, 256), (90, 32, 512, 256), (90, 128, 256, 256), (90, 128, 512, 64)],
)
def test_int4_is_served_unasked_only_where_it_is_known_to_gain(
    start, engine, monkeypatch, vllm_has_every_kernel, arch, group, width, experts
):
    monkeypatch.setattr(describe, "kernel_target", lambda *_: Target("a card", "cuda", arch, 132, 232448))
    start("moe")
    layer = build(engine, "compressed int4", 2048, width, packed_config(group_size=group), experts)
    assert is_served(layer) == ((arch, group, width, experts) == (90, 128, 512, 256))


@pytest.mark.parametrize("error", [NotImplementedError, ValueError])
def test_a_layer_for_which_vllm_has_no_kernel_is_served_unasked(start, engine, monkeypatch, error):
    choose = fp8.select_fp8_moe_backend

    def choose_none(**arguments):
        if not is_requantization_source():
            raise error("no kernel")
        return choose(**arguments)

    monkeypatch.setattr(fp8, "select_fp8_moe_backend", choose_none)
    start("moe")
    assert is_served(build(engine, "fp8 by block"))
    with pytest.raises(error, match="no kernel"):  # If we cannot serve it either, vLLM's own error stands.
        build(engine, "fp8 by block", activation="swiglustep")


def changed(kind, **changes):
    return {"config": CHECKPOINTS[kind][1] | changes}


def assert_declined(engine, warnings, reason, kind, **options):
    with contextlib.suppress(NotImplementedError):  # vLLM may have no kernel for it either.
        assert not is_served(build(engine, kind, **options))
    assert score("moe_layers") == (0, 1) and reason in warnings()[0]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("fp8 by block", changed("fp8 by block", weight_block_size=[16, 128]), "blocks are 16 x 128"),
        ("fp8 by block", {"activation": "swigluoai"}, "the order of the gate and up rows"),
        ("modelopt fp8", {"has_bias": True}, "biases"),
        ("compressed int4", {"config": packed_config(num_bits=8)}, "weight-only int8"),
        ("compressed int4", {"config": packed_config(group_size=256), "intermediate": 256}, "have 256 inputs"),
        ("gptq", changed("gptq", bits=8), "weight-only int8"),
        ("awq", changed("awq", zero_point=False), "no zero points"),
        ("moe_wna16 gptq", changed("moe_wna16 gptq", sym=False, checkpoint_format="gptq_v2"), "gptq_v2"),
        ("moe_wna16 gptq", changed("moe_wna16 gptq", sym=False, format="gptq_v2"), "gptq_v2"),
        ("nvfp4", changed("nvfp4", group_size=32), "have 32 inputs"),
    ],
)
def test_a_variant_that_we_do_not_serve_is_named(start, engine, warnings, kind, options, reason):
    start("moe", backend=BACKEND)
    assert_declined(engine, warnings, reason, kind, **options)


def test_fnuz_is_declined(start, engine, warnings, monkeypatch):
    start("moe", backend=BACKEND)
    monkeypatch.setattr(current_platform, "is_fp8_fnuz", lambda: True)
    assert_declined(engine, warnings, "e4m3fnuz", "fp8 by block")


@pytest.mark.parametrize("kernel", ["MARLIN", "HUMMING", "CPU"])
@pytest.mark.parametrize("force", ["", "1"])
def test_fp8_that_vllm_runs_with_16_bit_activations_stays_so(start, engine, warnings, monkeypatch, kernel, force):
    """As on an A100."""
    monkeypatch.setattr(fp8, "select_fp8_moe_backend", lambda **_: (Fp8MoeBackend[kernel], None))
    start("moe", backend=BACKEND, force=force)
    if force:
        assert is_served(build(engine, "fp8 by block"))
    else:
        assert_declined(engine, warnings, "W8A16", "fp8 by block")


def described_as(engine, monkeypatch, config):
    monkeypatch.setattr(loader_utils, "get_model_architecture", lambda config: (object, ""))
    described = SimpleNamespace(quantization_config=config)
    engine.model_config = mock.Mock(dtype=torch.bfloat16, hf_config=described, hf_text_config=None)


@pytest.mark.parametrize(
    "kind", [kind for kind, (_, config) in CHECKPOINTS.items() if config and kind != "gptq by row"]
)
def test_each_published_config_agrees_with_what_vllm_makes_of_it(start, engine, monkeypatch, kind):
    start("moe", backend=BACKEND)
    described_as(engine, monkeypatch, CHECKPOINTS[kind][1])
    assert is_served(build(engine, kind))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        *(
            ("gptq", {"dynamic": {f"+:{modules}": {"sym": False}}}, "zero points")
            for modules in (r".*\.down_proj", r".*\.w2", r".*experts\.2\.", r"model\.language_model", "language_model")
        ),
        ("fp8 by block", {"activation_scheme": "none"}, "W8A16"),
        ("int8", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
    ],
)
def test_a_rule_of_the_checkpoints_that_vllm_passes_over_is_heeded(
    start, engine, warnings, monkeypatch, kind, changes, reason
):
    start("moe", backend=BACKEND)
    described_as(engine, monkeypatch, CHECKPOINTS[kind][1] | changes)
    assert_declined(engine, warnings, reason, kind)


def test_a_rule_for_another_layer_changes_nothing_and_one_in_the_text_config_counts(start, engine, monkeypatch):
    start("moe", backend=BACKEND)
    described_as(engine, monkeypatch, CHECKPOINTS["gptq"][1] | {"dynamic": {r"+:.*layers\.1\.": {"sym": False}}})
    engine.model_config.hf_text_config, engine.model_config.hf_config = engine.model_config.hf_config, None
    assert is_served(build(engine, "gptq"))
    with contextlib.suppress(NotImplementedError):  # vLLM may have no kernel for it.
        build(engine, "gptq")
    assert score("moe_layers") == (1, 1)


def test_each_of_vllms_methods_is_read_or_refused_by_name():
    for method in QUANTIZATION_METHODS:
        if method.replace("-", "_") not in METHODS:
            with pytest.raises(ValueError, match=f"'{method.removeprefix('modelopt_')}', which is not served"):
                read_quantization({"quant_method": method})
    assert {method.replace("-", "_") for method in QUANTIZATION_METHODS} <= {*METHODS, *REFUSED.split()}


def test_asynchronous_eplb_is_left_to_vllm(start, engine, warnings):
    start("moe", backend=BACKEND)
    engine.parallel_config.enable_eplb = engine.parallel_config.eplb_config.use_async = True
    assert_declined(engine, warnings, "--eplb-config.use_async=false serves them", "bf16")


def test_a_monokernel_keeps_vllms_experts(start, engine, warnings):
    start("moe", backend=BACKEND)
    engine.kernel_config.monokernel = True
    assert_declined(engine, warnings, "--monokernel", "bf16")


@pytest.mark.parametrize(
    ("module", "served"),
    [
        ("vllm.models.glm5next.nvidia.model", False),
        ("vllm.models.flint.nvidia.model", False),
        ("vllm.models.of_tomorrow.nvidia.model", False),
        ("vllm.models.qwen4_exp.amd.model", False),
        ("vllm.models.qwen3_5.nvidia.model", True),
        ("vllm.model_executor.models.mixtral", True),
    ],
)
def test_a_model_with_kernels_of_its_own_keeps_vllms_experts(start, engine, monkeypatch, module, served):
    start("moe", backend=BACKEND)
    model = type("Model", (), {"__module__": module})
    monkeypatch.setattr(loader_utils, "get_model_architecture", lambda config: (model, ""))
    engine.model_config = mock.Mock(dtype=torch.bfloat16, hf_config=None, hf_text_config=None)
    assert is_served(build(engine, "bf16")) == served


@pytest.mark.parametrize("package", models.PLAIN_MODELS)
def test_the_models_that_we_call_plain_do_not_reach_into_vllms_kernel(package):
    files = [*Path(vllm.__file__).parent.joinpath("models", *package.split(".")).rglob("*.py")]
    if not files:
        pytest.skip("this release has no such model")
    inside = re.compile(r"\.moe_kernel|experts_cls|\.w13_weight|defer_\w*finalize|\._forward_impl")
    assert [file for file in files if "xpu" not in file.parts and inside.search(file.read_text())] == []


@pytest.mark.parametrize("kind", ["nvfp4", "fp8 by block"])
def test_a_strict_scheme_is_kept(start, engine, warnings, monkeypatch, kind):
    start("moe", backend=BACKEND)
    monkeypatch.setitem(envs.environment_variables, "VLLM_STRICT_QUANT_SCHEME", lambda: True)
    assert_declined(engine, warnings, "VLLM_STRICT_QUANT_SCHEME", kind)


@pytest.mark.parametrize(
    ("kind", "options", "word"),
    [
        ("gptq", changed("gptq", desc_act=True), "desc_act"),
        ("moe_wna16 gptq", changed("gptq", desc_act=True), "desc_act"),
        ("compressed int4", {"config": packed_config(actorder="group")}, "actorder"),
    ],
)
def test_activation_order_stops_the_load(start, engine, kind, options, word):
    """We rely on the configs to refuse it, since vLLM drops every `g_idx` before a layer could see it."""
    start("moe", backend=BACKEND)
    with pytest.raises(ValueError, match=word):
        build(engine, kind, **options)
