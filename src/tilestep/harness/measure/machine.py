"""The device that a command runs on, and what to say about it."""

import importlib.metadata
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from tilestep._core.version import __version__
from tilestep._runtime.target import Target, choose_backend, kernel_target


@dataclass(frozen=True)
class Machine:
    device: torch.device
    backend: str
    reason: str

    @classmethod
    def find(cls, device: str | None = None, backend: str | None = None) -> "Machine":
        """The best device present and its back end, unless they are named."""
        if device is not None:
            place, why = _usable(device), "the device was named"
        elif backend in ("triton", "ascend") and os.environ.get("TRITON_INTERPRET") == "1":
            place, why = torch.device("cpu"), "TRITON_INTERPRET=1 runs the kernels on the CPU"
        elif torch.cuda.is_available():
            place, why = _usable("cuda"), "torch sees a GPU"
        elif _has_npu():
            place, why = _usable("npu"), "torch sees an NPU"
        elif torch.version.cuda or torch.version.hip:
            place, why = torch.device("cpu"), "torch finds no GPU"
        else:
            place, why = torch.device("cpu"), "this build of torch has no GPU support"
        if place.type in ("cuda", "npu"):
            torch.get_device_module(place).set_device(place)
        chosen = choose_backend(backend, place)
        how = "the back end was named" if backend else f'{place.type} tensors take the "{chosen}" back end'
        return cls(place, chosen, f"{why}, and {how}")

    @property
    def target(self) -> Target | None:
        """The kernels' target, or None for PyTorch. Reading it raises if the back end cannot serve the device."""
        return kernel_target(self.backend, self.device)

    @property
    def name(self) -> str:
        if self.device.type in ("cuda", "npu"):
            return torch.get_device_module(self.device).get_device_name(self.device)
        if self.device.type != "cpu":
            return str(self.device)
        listing = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
        return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"

    def describe(self) -> dict[str, str]:
        return {
            "device": f"{self.device} ({self.name})",
            "backend": self.backend,
            "tilestep": __version__,
            "torch": torch.__version__,
            "triton": _installed("triton"),
            "python": platform.python_version(),
        }


def _has_npu() -> bool:
    """Return whether there is an NPU. Where torch-npu is installed, torch has loaded it by itself."""
    return hasattr(torch, "npu") and torch.npu.is_available()


def _usable(device: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {device} cannot be used: {str(error).splitlines()[0]}") from error
    return probe.device


def _installed(module: str) -> str:
    """The version of whichever distribution provides `module`: AMD's and Ascend's Triton go by other names."""
    names = importlib.metadata.packages_distributions().get(module)
    return importlib.metadata.version(names[0]) if names else "not installed"
