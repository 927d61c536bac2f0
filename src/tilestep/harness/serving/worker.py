"""What a server's worker says of its machine, in any engine."""

import importlib.metadata
from typing import Any

import torch

from tilestep._core.version import __version__
from tilestep.harness.measure.machine import Machine

_PACKAGES = ("torch", "triton", "python")


def describe_worker(engine: str, device: torch.device) -> dict[str, Any]:
    """`engine` is the name of its package. A stored run shows by that key which engine it was."""
    machine = Machine(device, "", "")
    versions = {name: str(value) for name, value in machine.describe().items() if name in _PACKAGES}
    return {
        "machine": {"device": machine.name, engine: importlib.metadata.version(engine), **versions},
        "tilestep": __version__,
        "has_card": device.type == "cuda",
    }
