"""Switching the adapter on in vLLM Ascend's worker, and the names that it declares."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
from ascend_layers import block_tables, delta_layer, load_experts, moe_layer
from helpers import ROOT
from vllm import envs
from vllm.platforms import current_platform
from vllm_ascend.device.hardware import AscendDeviceType

from tilestep.integrations.common.patches import find
from tilestep.integrations.vllm import UnsupportedVllm, counts
from tilestep.integrations.vllm.report import describe_installation
from tilestep.integrations.vllm_ascend import symbols

HOOKS = {
    "conv": symbols.CONV_UPDATE.path,
    "slots": f"{symbols.BLOCK_TABLES.path}.compute_slot_mappings",
    "moe": f"{symbols.W8A8_SCHEME.path}.apply",
}
STOCK = {part: find(path) for part, path in HOOKS.items()}


def replaced():
    return [part for part, path in HOOKS.items() if find(path) is not STOCK[part]]


def test_the_real_platform_and_the_supported_release_are_under_test():
    assert type(current_platform).__name__ == "NPUPlatform" and symbols.VERSION.get() == symbols.SUPPORTED
    assert f"vllm-ascend=={symbols.SUPPORTED} " in (ROOT / "Makefile").read_text()


def test_info_says_which_parts_there_are():
    assert describe_installation()["  parts"].startswith("conv, slots and moe, by name")


def test_all_switches_nothing_on(start, warnings):
    start("all")
    assert replaced() == [] and counts() == {} and "only by name: conv,slots,moe" in warnings()[0]


@pytest.mark.parametrize("part", HOOKS)
def test_a_part_is_on_only_if_it_is_named(start, part):
    start(f"all,{part}")
    assert replaced() == [part] and f"named=('{part}',)" in envs.environment_variables["TILESTEP_VLLM"]()


def test_the_log_gives_each_self_check_and_then_the_summary(start, engine, rank, caplog, warnings):
    finish = start("conv,slots,moe")
    delta_layer(engine), delta_layer(engine), load_experts(moe_layer(engine))
    finish(block_tables())
    assert caplog.text.count("self-check passed") == 3 and warnings() == []
    assert caplog.messages[-1].endswith(
        "in vLLM Ascend 0.35.0rc1 serves:\n  conv: 2 of 2 layers\n  slots: 2 of 2 layers\n  moe: 1 of 1 layers"
    )
    assert rank.worker.tilestep_counts()["moe_layers"]["served"] == 1


def test_a_named_part_that_is_not_offered_gets_a_warning(start, warnings):
    start("slots,gdn")()
    assert replaced() == ["slots"] and "gdn: off, since it is not offered on an NPU" in warnings()[0]


@pytest.mark.parametrize("chip", [AscendDeviceType._310P, AscendDeviceType.A5])
def test_a_chip_that_our_kernels_are_not_compiled_for_is_left_alone(start, warnings, chip):
    with mock.patch("vllm_ascend.device.device_config.get_ascend_device_type", lambda: chip):
        start("conv,slots,moe")
    assert replaced() == [] and chip.name in warnings()[0]


def test_a_missing_name_stops_the_start_with_nothing_replaced(start, monkeypatch):
    monkeypatch.delattr("vllm_ascend.attention.gdn._get_packed_conv_weights")
    with pytest.raises(UnsupportedVllm, match=r"conv: .*_get_packed_conv_weights cannot be loaded"):
        start("conv,slots,moe")
    assert replaced() == []


def test_a_changed_signature_concerns_only_the_parts_that_use_it():
    functions = [symbol for symbol in symbols.TABLE if symbol.signature is not None]
    assert len(functions) > 10
    changed = inspect.signature(lambda novel: None)
    for symbol in functions:
        with mock.patch.dict(vars(symbol.get()), __signature__=changed):
            assert set(symbols.TABLE.mismatches(set(HOOKS), set(), late=False)) == set(symbol.parts), symbol.path


def test_the_adapter_stays_within_800_lines():
    assert sum(file.read_text().count("\n") for file in Path(symbols.__file__).parent.glob("*.py")) <= 800
