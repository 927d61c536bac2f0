"""The table of vLLM's names: each one is checked, and the adapters use no other."""

import ast
import builtins
import inspect
import logging
import re
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock
from weakref import WeakSet

import numpy as np
import pytest
import torch
from adapters.switching import as_on, take_out
from rich.progress import Progress
from vllm import envs

import tilestep
from tilestep.integrations.common.patches import find
from tilestep.integrations.common.symbols import functions_of
from tilestep.integrations.vllm import plugin, register, symbols
from tilestep.integrations.vllm.releases import SUPPORTED
from tilestep.integrations.vllm.settings import PARTS

SOURCE = Path(tilestep.__file__).parent
ADAPTERS = [
    path for path in (SOURCE / "integrations" / "vllm").rglob("*.py") if path.stem not in ("symbols", "releases")
]
NEEDED = [symbol for symbol in symbols.TABLE if symbol.parts]


def last_word(symbol):
    return re.split("[.:]", symbol.path)[-1]


def swapped(words, name):
    return tuple(f"{name}_renamed" if word == name else word for word in words)


@contextmanager
def renamed(symbol):
    """vLLM as it would be if that name had changed, in its definition and in its class's code."""
    name, owner = last_word(symbol), find(symbol.path[: -len(last_word(symbol)) - 1])
    with ExitStack() as changes:
        if name in vars(owner).get("_member_map_", ()):  # An enum refuses to lose a member.
            module = sys.modules[owner.__module__]
            others = {each.name: each.value for each in owner if each.name != name}
            changes.enter_context(mock.patch.object(module, owner.__name__, Enum(owner.__name__, others)))
            yield
            return
        if inspect.ismodule(owner):  # Its own code goes on finding the name, and some names are made on demand.

            def look_up(module, word):
                return ModuleType.__getattribute__(module, *swapped([word], name))

            changes.callback(setattr, owner, "__class__", type(owner))
            owner.__class__ = type("Renamed", (ModuleType,), {"__getattribute__": look_up})
            yield
            return
        for holder in (owner, *type(owner).__mro__) if not inspect.isclass(owner) else owner.__mro__:
            if name in vars(holder) and holder is not object:
                changes.callback(setattr, holder, name, vars(holder)[name])
                delattr(holder, name)
        if name in (fields := vars(owner).get("__dataclass_fields__", {})):
            changes.enter_context(mock.patch.dict(fields))
            del fields[name]
        for function in functions_of(owner):
            code = function.__code__
            changes.callback(setattr, function, "__code__", code)
            function.__code__ = code.replace(
                co_names=swapped(code.co_names, name), co_consts=swapped(code.co_consts, name)
            )
        yield


@contextmanager
def with_a_renamed_parameter(symbol):
    function = symbol.get()
    signature = inspect.signature(function)
    extra = inspect.Parameter("novel", inspect.Parameter.POSITIONAL_ONLY)
    changed = signature.replace(parameters=[extra, *list(signature.parameters.values())[1:]])
    with mock.patch.dict(vars(function), __signature__=changed):
        yield


@pytest.fixture
def parts_off(start, monkeypatch, caplog, warnings):
    """Starts the plugin and a worker after a change to vLLM. Returns the warning of each part that is off."""
    monkeypatch.setenv("TILESTEP_VLLM", "all")
    monkeypatch.setenv("TILESTEP_FUSED_MC2", "2")

    def parts_off(symbol, change):
        caplog.clear()
        with as_on("cpu" if symbol.only == ("cpu",) else "cuda"), change(symbol):
            try:
                register()
                plugin.start_worker()
                on = set(plugin._on)
            finally:
                take_out()
        off = {
            part: warning for warning in warnings() for part in re.findall(r"^tilestep's (\w+) part is off", warning)
        }
        assert len(off) == len(warnings()) and on == set(PARTS) - set(off), (symbol.path, warnings())
        return off

    return parts_off


def assert_right_parts(symbol, off):
    """A class may inherit the name, and another name may be the same class, so those count as well."""
    name = last_word(symbol)
    alike = [other for other in NEEDED if name in re.split("[.:]", other.path.partition(":")[2])]
    assert set(symbol.parts) <= set(off) <= {part for other in alike for part in other.parts}, symbol.path
    for warning in off.values():
        assert name in warning and all(release in warning for release in SUPPORTED), warning


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_part_fits_as_it_is(start, monkeypatch, warnings, device):
    monkeypatch.setenv("TILESTEP_FUSED_MC2", "2")
    start("all", device=device)
    with as_on(device):
        plugin.start_worker()
    assert list(plugin._on) == list(PARTS) and warnings() == []


@pytest.mark.parametrize("part", PARTS)
def test_renaming_each_name_switches_off_the_parts_that_need_it(parts_off, part):
    own = [symbol for symbol in NEEDED if symbol.parts[0] == part]
    assert len(own) > 2
    for symbol in own:
        assert_right_parts(symbol, parts_off(symbol, renamed))


def test_renaming_a_parameter_of_each_function_does_so_too(parts_off):
    functions = [symbol for symbol in NEEDED if symbol.signature is not None]
    assert len(functions) > 50
    for symbol in functions:
        assert_right_parts(symbol, parts_off(symbol, with_a_renamed_parameter))


def test_a_part_that_goes_off_in_the_worker_leaves_nothing_behind(start, monkeypatch):
    stock = symbols.RUNNER.get().__init__, symbols.ROUTED_EXPERTS.get()._get_quant_method
    start()
    monkeypatch.delattr("vllm.model_executor.models.deepseek_v2.DeepseekV2MLP")
    plugin.start_worker()
    assert stock == (symbols.RUNNER.get().__init__, symbols.ROUTED_EXPERTS.get()._get_quant_method)
    assert "moe" not in envs.environment_variables["TILESTEP_VLLM"]().partition("Settings")[0]


def test_no_adapter_spells_out_a_path_into_vllm():
    paths = [(file.name, found) for file in ADAPTERS for found in re.findall(r"\"vllm[\w.]*:[\w.]+", file.read_text())]
    assert paths == [] and not any(re.search(r"^\s*(import|from) vllm", file.read_text(), re.M) for file in ADAPTERS)


def names_defined_in(files):
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (each.target.id for each in node.body if isinstance(each, ast.AnnAssign))
        elif isinstance(node, ast.Module):
            assigned = (
                each for line in node.body if isinstance(line, ast.Assign | ast.AnnAssign) for each in ast.walk(line)
            )
            yield from (each.id for each in assigned if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def attributes_used_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and not re.match(
            r"(torch|np|os|logging|math|importlib|time)\b", ast.unparse(node)
        ):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def test_every_attribute_that_an_adapter_uses_is_declared_or_is_not_vllms():
    """It goes by the word alone, so it misses a name of vLLM's that we or torch also have."""
    python = [torch.Tensor, torch.nn.Module, logging.Logger, Counter, WeakSet, ExitStack, inspect.Parameter, Progress]
    python += [partial, np.ndarray]
    python += [value for value in vars(builtins).values() if inspect.isclass(value)]
    known = {name for kind in python for name in dir(kind)} | set(names_defined_in(SOURCE.rglob("*.py")))
    known |= {"_make", "_replace", "__annotations__", *map(last_word, symbols.TABLE)}
    known |= {"model_share_config", "use_replayssm_trackers"}  # They are declared for the newer release alone.
    # These belong to the compressed-tensors package's description of a scheme.
    known |= {"actorder", "strategy", "type"}
    # Each drafter has its own class, and `obstacles.py` looks for these in it.
    known |= {"lm_head", "logits_processor"}
    known |= {"load_weights", "do_kv_cache_update"}  # Each model, and each attention back end, has its own.
    used = {(file.name, name) for file in ADAPTERS for name in attributes_used_in(file)}
    assert sorted(pair for pair in used if pair[1] not in known and "tilestep" not in pair[1]) == []
