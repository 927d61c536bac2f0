"""A pytest plugin that compiles the GPU tests' kernels on a machine with no GPU, into Triton's cache.

    PYTHONPATH=tools pytest -p warm_test_kernels -m gpu -n auto --tb=no

The tests run on the CPU, where each call is compiled for an H100 and then answered by the "torch" back end. Their
outcomes mean nothing, and one that needs CUDA itself stops early. A GPU then compiles only what is left.
"""

import os
from typing import Any
from unittest import mock

import pytest
import torch

from tilestep._runtime import target
from tilestep._runtime.operator import Operator, planning
from tilestep.harness.explain.cards import CARDS

_run = Operator._run
TARGETS = {"triton": CARDS["H100"].target, "ascend": target._with_ascend_tiles(CARDS["H100"].target, 48)}


def compile_and_run(operator: Operator[Any], call: Any) -> list[Any]:
    if (assumed := TARGETS.get(getattr(call, "backend", ""))) is None:
        return _run(operator, call)
    with mock.patch.object(target, "_assumed", [assumed]), planning():
        _run(operator, call)
    return _run(operator, call._replace(backend="torch"))


def pytest_plugin_registered(plugin: Any) -> None:
    """Undo what tests/conftest.py chooses where there is no GPU."""
    if hasattr(plugin, "PLACES"):
        del os.environ["TRITON_INTERPRET"]
        plugin.PLACES |= {name: plugin.Where(torch.device("cpu"), own.backend) for name, own in plugin.PLACES.items()}
        target._assumed.append(TARGETS["triton"])  # For the calls that have no `backend` field.
        Operator._run = compile_and_run  # type: ignore[method-assign]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """`-m` has chosen by now. Without their marks, the tests are not skipped."""
    for item in items:
        item.own_markers = [mark for mark in item.own_markers if mark.name != "gpu"]
