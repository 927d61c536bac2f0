import pytest
import vllm
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.model_executor.model_loader import base_loader
from vllm.v1.worker.gpu.block_table import BlockTables

from tilestep._runtime import tuned
from tilestep.integrations.vllm import UnsupportedVllm, register


def seams():
    """The conv is looked up in a model that imported it before the plugin was loaded."""
    return {
        "conv": mamba_mixer2.causal_conv1d_update,
        "slots": BlockTables.compute_slot_mappings,
        "moe": RoutedExperts._get_quant_method,
        "gdn": QwenGatedDeltaNetAttention.__init__,
        "layer": base_loader.initialize_model,
    }


def replaced():
    return [part for part, function in seams().items() if function.__globals__["__name__"].startswith("tilestep")]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        *((word, "") for word in ("", "0", "Off")),
        *((word, "conv slots moe gdn layer") for word in ("all", "1")),
        ("conv", "conv"),
        ("gdn", "gdn"),
        (" Slots, moe", "slots moe"),
    ],
)
def test_only_the_named_parts_are_replaced(start, parts, expected):
    start(parts, device="cuda")
    assert replaced() == expected.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": "conv,slot"}, "TILESTEP_VLLM is 'conv,slot'; expected \"all\", or some of conv, slots, moe"),
        ({"backend": "cuda"}, "TILESTEP_VLLM_BACKEND is 'cuda'"),
        ({"force": "maybe"}, "TILESTEP_VLLM_FORCE_W8A8 is 'maybe'"),
    ],
)
def test_a_misspelt_setting_is_an_error(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


@pytest.mark.parametrize("name", ["TILESTEP_TUNED", "TILESTEP_CHECK_VALUES"])
def test_a_wrong_setting_of_the_library_stops_the_start(start, monkeypatch, name):
    monkeypatch.setattr(tuned, "_active", None)
    monkeypatch.setenv(name, "absent.json")
    with pytest.raises(ValueError, match=r"absent\.json"):
        start()


def test_loading_twice_wraps_once(start):
    start(device="cuda")
    first = seams()
    register()
    assert seams() == first and causal_conv1d.causal_conv1d_update is first["conv"]


def test_the_plugin_is_part_of_the_key_of_vllms_compile_cache(start):
    stock = envs.compile_factors()
    start("conv")
    some = envs.compile_factors()
    start("all")
    assert stock != some != envs.compile_factors() != stock


def test_a_changed_vllm_is_named_and_left_alone(start, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(BlockTables, "__init__", lambda self, block_sizes, kernel_block_sizes: None)
    monkeypatch.delattr("vllm.model_executor.layers.quantization.online.int8.Int8OnlineMoEMethod")
    with pytest.raises(UnsupportedVllm) as raised:
        start(device="cuda")
    heading, slots, moe, advice = str(raised.value).splitlines()
    assert "do not fit vLLM 0.99.0" in heading and "TILESTEP_VLLM" in advice
    assert "slots: " in slots and "takes (self, block_sizes, kernel_block_sizes); expected (self, " in slots
    assert "moe: " in moe and "Int8OnlineMoEMethod" in moe
    assert replaced() == []


def test_a_changed_default_is_a_changed_signature(start, monkeypatch):
    monkeypatch.setattr(causal_conv1d.causal_conv1d_fn, "__defaults__", (None, None, "silu", -1, None, None, False))
    with pytest.raises(UnsupportedVllm, match=r"conv: .*null_block_id=None.*expected .*null_block_id=0"):
        start(device="cuda")


def test_another_release_with_the_same_signatures_gets_a_warning(start, monkeypatch, warnings):
    monkeypatch.setattr(vllm, "__version__", "0.36.1")
    start()
    assert len(warnings()) == 1 and "not 0.36.1" in warnings()[0]


def test_another_kind_of_device_is_left_to_vllm(start, warnings):
    start(device="xpu")
    assert replaced() == [] and "xpu" in warnings()[0]
