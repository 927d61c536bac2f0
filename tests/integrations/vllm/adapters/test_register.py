import os
from unittest import mock

import pytest
import vllm
from adapters.switching import take_out
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.model_executor.model_loader import base_loader
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tilestep._core.extras import release
from tilestep._runtime import tuned
from tilestep.integrations.vllm import UnsupportedVllm, counts, register, symbols
from tilestep.integrations.vllm.releases import SUPPORTED
from tilestep.integrations.vllm.report import describe_installation
from tilestep.integrations.vllm.settings import PARTS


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


def break_slots_and_moe(monkeypatch):
    monkeypatch.setattr(BlockTables, "__init__", lambda self, block_sizes, kernel_block_sizes: None)
    monkeypatch.delattr("vllm.model_executor.layers.quantization.online.int8.Int8OnlineMoEMethod")


def test_parts_that_do_not_fit_go_off_and_the_others_stay(start, monkeypatch, warnings):
    break_slots_and_moe(monkeypatch)
    start(device="cuda")
    slots, moe = warnings()
    assert "slots part is off" in slots and "takes (self, block_sizes, kernel_block_sizes), and not (self, " in slots
    assert "moe part is off" in moe and "Int8OnlineMoEMethod" in moe
    assert all(" and ".join(SUPPORTED) in warning for warning in warnings())
    assert replaced() == ["conv", "gdn", "layer"]
    assert ["Int8OnlineMoEMethod" in reason for reason in counts()["moe_part"]["reasons"]] == [True]


@pytest.mark.parametrize("parts", ["conv,moe", "all,moe"])
def test_a_part_that_was_named_and_does_not_fit_stops_the_start(start, monkeypatch, parts):
    break_slots_and_moe(monkeypatch)
    with pytest.raises(UnsupportedVllm) as raised:
        start(parts, device="cuda")
    heading, moe, advice = str(raised.value).splitlines()
    assert f"do not fit vLLM {vllm.__version__}" in heading and "TILESTEP_VLLM" in advice
    assert "moe: " in moe and "Int8OnlineMoEMethod" in moe
    assert replaced() == []


def test_a_name_that_only_a_worker_checks_stops_its_start_too(start, monkeypatch):
    monkeypatch.delattr("vllm.model_executor.models.qwen3_next.Qwen3NextAttention._project_qkv_gate")
    start("layer")
    with pytest.raises(UnsupportedVllm, match=r"layer: .*_project_qkv_gate"):
        WorkerWrapperBase.init_device(mock.Mock(vllm_config=VllmConfig()))


def test_a_function_that_has_become_a_value_is_a_misfit(start, monkeypatch, warnings):
    monkeypatch.setattr("vllm.model_executor.layers.mamba.mamba_utils.is_conv_state_dim_first", True)
    start(device="cuda")
    assert "gdn" not in replaced() and "is_conv_state_dim_first is no longer a function" in warnings()[0]


def test_a_changed_default_is_a_changed_signature(start, monkeypatch):
    monkeypatch.setattr(causal_conv1d.causal_conv1d_fn, "__defaults__", (None, None, "silu", -1, None, None, False))
    with pytest.raises(UnsupportedVllm, match=r"conv: .*null_block_id=None.*and not .*null_block_id=0"):
        start("conv", device="cuda")


def test_a_supported_release_gets_no_warning_and_another_does(start, monkeypatch, warnings):
    start("slots")
    assert release(vllm.__version__) in map(release, SUPPORTED) and warnings() == []
    take_out()
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    start("slots")
    assert len(warnings()) == 1 and "not 0.99.1" in warnings()[0] and replaced() == ["slots"]


def test_rays_actors_get_all_of_our_variables(start, monkeypatch):
    monkeypatch.setenv("TILESTEP_FUSED_MC2", "2")
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "0")
    start(backend="torch", force="1")
    ours = {name for name in os.environ if name.startswith("TILESTEP_")}
    assert len(ours) >= 5 and ours <= get_env_vars_to_copy()


@pytest.mark.skipif(not symbols.NEUTRAL_PLUGINS.exists, reason="this release never chooses its front end")
@pytest.mark.parametrize("parts", ["", "all"])
def test_being_installed_does_not_cost_the_rust_front_end(start, monkeypatch, parts):
    from vllm.entrypoints.launchers.frontend_selection import ModelFacts, outside_rollout_scope

    def obstacle():
        return outside_rollout_scope(mock.Mock(api_server_count=1), ModelFacts("generate", False, False, False))

    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    assert obstacle() == "general-plugin: tilestep"
    start(parts)
    assert obstacle() is None


def test_info_says_which_parts_fit(start, monkeypatch):
    assert describe_installation() == {"vllm": vllm.__version__, **{f"  {part}": "fits" for part in PARTS}}
    monkeypatch.delattr("vllm.model_executor.models.deepseek_v2.DeepseekV2MLP")
    lines = describe_installation()
    assert (
        lines["  moe"].startswith("does not fit: ") and "DeepseekV2MLP" in lines["  moe"] and lines["  gdn"] == "fits"
    )
    assert replaced() == []


def test_another_kind_of_device_is_left_to_vllm(start, warnings):
    start(device="xpu")
    assert replaced() == [] and "xpu" in warnings()[0]
