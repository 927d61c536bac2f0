"""Everything of tilestep's runs as on an NPU. Only the device, and the last stage of compiling, are stand-ins."""

import sys
from collections import defaultdict
from contextlib import nullcontext
from types import ModuleType

import pytest
import torch
import triton
from compiles import watch_compiles
from toolchain import to_hivm, to_linalg

from tilestep._runtime import compiler
from tilestep._runtime.target import ascend_target, assume

CHIPS = {"A2": ascend_target("Ascend910B3", 40), "A3": ascend_target("Ascend910_9382", 48)}

_npu = ModuleType("torch.npu")
_npu.device, _npu.current_device, _npu.is_available = lambda index: nullcontext(), lambda: 0, lambda: False
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", _npu)
sys.modules["torch_npu"] = ModuleType("torch_npu")
torch.set_num_threads(1)


@pytest.fixture(params=CHIPS)
def compiled(request, monkeypatch, record_property):
    """The kernels that the launchers compile for each chip during the test."""
    monkeypatch.setattr(triton, "compile", lambda *given, **named: to_hivm(to_linalg(*given, **named)))
    monkeypatch.setattr(compiler, "_compiled", {})
    with assume(CHIPS[request.param]), watch_compiles() as kernels:
        yield kernels
    if request.node.path.name == "test_launches.py":
        record_property("on_chip", [(kernel.name, request.param, kernel.on_chip) for kernel in kernels])


def pytest_terminal_summary(terminalreporter):
    plans = defaultdict(list)
    for report in terminalreporter.stats.get("", []):
        for name, chip, on_chip in dict(report.user_properties).get("on_chip", []):
            plans[name, chip].append(on_chip)
    if plans:
        terminalreporter.section("on-chip bytes: the least and the most over a kernel's variants")
        terminalreporter.line(f"{'kernel':24}{'chip':6}{'variants':>8}{'Unified Buffer':>22}{'L1':>22}")
    for (name, chip), variants in sorted(plans.items()):
        sizes = ([variant.get(memory, 0) for variant in variants] for memory in ("ub", "cbuf"))
        ranges = "".join(f"{f'{min(used):,} - {max(used):,}' if any(used) else '':>22}" for used in sizes)
        terminalreporter.line(f"{name:24}{chip:6}{len(variants):8}{ranges}")
