"""Switching the plugin on: its settings, SGLang's names and flags, the self-check and the summary."""

import inspect
import logging
import os
import re
from unittest import mock

import pytest
from helpers import run_python
from sglang_models import checkpoint
from sglang_runner import ServerArgs, load, load_plugins, reasons, served

from tilestep.harness.explain.sglang.installation import describe_sglang
from tilestep.integrations.common.patches import Patches, SymbolMismatch, find
from tilestep.integrations.common.symbols import functions_of
from tilestep.integrations.sglang import UnsupportedSglang, counts, obstacles, symbols

pytestmark = pytest.mark.forked


def rename(symbol, patches):
    """Take the name out of its module or its class, and out of that class's code."""
    owner_path, name = re.fullmatch(r"(.*?)\.?(\w+)", symbol.path).groups()
    owner = find(owner_path)
    if inspect.ismodule(owner):
        patches.enter_context(mock.patch.dict(vars(owner), __getattr__=None))  # Some names are made on demand.
        vars(owner).pop(name, None)
        del vars(owner)["__getattr__"]
        return
    if name in getattr(owner, "__members__", ()):  # An enum refuses to lose a member.
        others = dict.fromkeys(set(owner.__members__) - {name})
        patches.set(inspect.getmodule(owner), owner.__name__, type(owner.__name__, (), others))
        return
    for holder in (owner if inspect.isclass(owner) else type(owner)).__mro__[:-1]:
        if name in vars(holder):
            patches.set(holder, name, None)
            delattr(holder, name)
    patches.enter_context(mock.patch.dict(getattr(owner, "__dataclass_fields__", {}))).pop(name, None)
    for function in functions_of(owner):
        code = function.__code__
        patches.callback(setattr, function, "__code__", code)
        words = {
            kind: tuple("renamed" if word == name else word for word in getattr(code, kind))
            for kind in ("co_names", "co_consts")
        }
        function.__code__ = code.replace(**words)


def misfits():
    return symbols.TABLE.mismatches({*obstacles.PARTS}, set(), True) | symbols.TABLE.mismatches(
        {*obstacles.PARTS}, set(), False
    )


def test_every_declared_name_fits_and_renaming_it_switches_its_parts_off():
    assert describe_sglang() == {
        "sglang": symbols.SUPPORTED,
        **{f"  {p}": "fits" for p in obstacles.PARTS},
    }
    for symbol in symbols.TABLE:
        with Patches() as patches:
            rename(symbol, patches)
            with pytest.raises(SymbolMismatch, match=symbol.name.rpartition(".")[2]):
                symbol.check()
            assert misfits().keys() >= set(symbol.parts), symbol.path


def test_a_new_parameter_of_any_declared_function_is_noticed():
    for symbol in (symbol for symbol in symbols.TABLE if symbol.signature):
        novel = inspect.Signature([inspect.Parameter("novel", inspect.Parameter.POSITIONAL_ONLY)])
        function = getattr(symbol.get(), "__func__", symbol.get())
        with (
            mock.patch.object(function, "__signature__", novel, create=True),
            pytest.raises(SymbolMismatch, match="takes"),
        ):
            symbol.check()


def test_no_default_of_sglangs_is_an_obstacle():
    assert obstacles.of_flags(ServerArgs(model_path="unused"), *obstacles.PARTS, obstacles.PACKED) is None


def test_switched_off_it_changes_nothing():
    os.environ.pop("TILESTEP_SGLANG", None)
    before = dict(vars(symbols.RUNNER.get()))
    load_plugins()
    assert dict(vars(symbols.RUNNER.get())) == before and not counts()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"TILESTEP_SGLANG": "conv"}, "TILESTEP_SGLANG is 'conv'; expected"),
        ({"TILESTEP_SGLANG": "all", "TILESTEP_SGLANG_BACKEND": "cuda"}, "TILESTEP_SGLANG_BACKEND is 'cuda'"),
        ({"TILESTEP_SGLANG": "1", "TILESTEP_TUNED": "missing.json"}, "missing.json"),
    ],
)
def test_a_wrong_setting_ends_the_process_although_sglang_catches_exceptions(setting, message):
    os.environ.update(setting)
    with pytest.raises(SystemExit, match=message):
        load_plugins()


def test_importing_the_plugin_imports_no_sglang():
    done = run_python("-c", "import sys, tilestep.integrations.sglang; print('sglang' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_a_part_that_does_not_fit_is_off_with_a_warning_and_the_others_serve(tmp_path, caplog):
    checkpoint(tmp_path / "model")
    rename(symbols.CHECKPOINT_OFFSETS, Patches())
    load(tmp_path / "model", tmp_path)
    *_, summary = (record for record in caplog.records if record.name == "sglang.tilestep")
    assert summary.levelno == logging.WARNING
    assert re.search(r"moe: 4 of 4 layers, 4 of 4 whole blocks\n  gdn: off, since .*track_window_ends", summary.message)


def test_a_part_that_was_named_and_does_not_fit_stops_the_start(tmp_path):
    checkpoint(tmp_path / "model")
    rename(symbols.CHECKPOINT_OFFSETS, Patches())
    with pytest.raises(UnsupportedSglang, match="gdn part does not fit"):
        load(tmp_path / "model", tmp_path, "all,gdn")


def test_layers_that_differ_from_sglangs_are_left_to_it(tmp_path, monkeypatch):
    """Here SGLang has come to mean something else by a checkpoint, by its shared expert's gate and by a norm."""
    checkpoint(tmp_path / "model")
    monkeypatch.setattr(symbols.BACKEND.get(), "_track_mamba_state_extend", lambda *_, **__: None)
    monkeypatch.setattr(
        "sglang.srt.models.qwen2_moe.fused_gate_sigmoid_mul_add", lambda x, w, shared, out: out.add_(shared)
    )
    norm = find("sglang.srt.layers.layernorm:GemmaRMSNorm")
    monkeypatch.setattr(norm, "forward_native", lambda _, x, residual: (x + residual, x + residual))
    load(tmp_path / "model", tmp_path)
    for entry, layers in (("gdn_layers", 3), ("moe_blocks", 4), ("decoder_layers", 4)):
        assert sum(count for reason, count in reasons(entry).items() if "self-check failed" in reason) == layers
    assert served("moe_layers") == 4


def test_another_device_keeps_every_layer(tmp_path, caplog):
    checkpoint(tmp_path / "model")
    os.environ["TILESTEP_SGLANG"] = "all"
    load_plugins()
    type(symbols.PLATFORM.get()).is_cuda = lambda _: False
    load(tmp_path / "model", tmp_path)
    assert {*reasons("moe_layers"), *reasons("gdn_layers"), *reasons("decoder_layers")} == {obstacles.OTHER_DEVICE}
    assert "serves nothing" in caplog.text
