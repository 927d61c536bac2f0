"""Which back end serves a device, and what the kernels may assume of it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import torch

from tilestep._core.plans import forget_plans

BACKENDS = ("torch", "triton", "ascend")
_OLDEST_TRITON = (3, 6)


class BackendError(ValueError):
    """The back end cannot serve this call on this machine."""


@dataclass(frozen=True)
class Target:
    """What tiles are chosen for, and kernels compiled for."""

    name: str
    vendor: str  # Triton's "cuda" or "hip", or "interpreter".
    arch: int | str
    cores: int
    shared_bytes: int
    warp_size: int = 32
    index: int | None = None  # The device that launches go to, if there is one.

    @property
    def has_ptx(self) -> bool:
        return self.vendor == "cuda"

    @property
    def chains(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.has_ptx and int(self.arch) >= 90


# The interpreter takes an H100's tiles, so that it tests the indexing that a GPU runs.
INTERPRETER = Target("interpreter", "interpreter", 0, 132, 232448)
_assumed: list[Target] = []


@contextmanager
def assume(target: Target) -> Iterator[None]:
    """Make the "triton" back end compile for `target` and run nothing, whatever device the tensors are on."""
    forget_plans()
    _assumed.append(target)
    try:
        yield
    finally:
        _assumed.pop()
        forget_plans()


def choose_backend(backend: object, device: torch.device) -> str:
    if backend is None:
        return {"cuda": "triton", "npu": "ascend"}.get(device.type, "torch")
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; expected None or one of {', '.join(map(repr, BACKENDS))}")
    return backend


def kernel_target(backend: object, device: torch.device) -> Target | None:
    """The target of the kernels that serve `device`, or None where plain PyTorch does."""
    chosen = choose_backend(backend, device)
    if chosen == "torch":
        return None
    if chosen == "ascend":
        raise BackendError('this version of tilestep has no "ascend" kernels; pass backend="torch"')
    triton = _import_triton()
    if _assumed:
        return _assumed[-1]
    if triton.knobs.runtime.interpret:
        if device.type != "cpu":
            raise BackendError(f"TRITON_INTERPRET=1 runs kernels on CPU tensors, but these are on {device}")
        return INTERPRETER
    if device.type != "cuda":
        raise BackendError(
            f'backend "triton" needs tensors on a GPU, but these are on {device}; '
            'pass backend="torch", or set TRITON_INTERPRET=1 before starting Python'
        )
    return _gpu_target(device.index)


def _import_triton() -> ModuleType:
    needed = f'backend "triton" needs Triton {".".join(map(str, _OLDEST_TRITON))} or later (torch 2.10 brings it)'
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise BackendError(f'{needed}, and none is installed; install it or pass backend="torch"') from error
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        raise BackendError(f'{needed}, but {triton.__version__} is installed; upgrade or pass backend="torch"')
    return triton


@cache
def _gpu_target(index: int) -> Target:
    driver = _import_triton().runtime.driver.active
    with torch.cuda.device(index):
        gpu = driver.get_current_target()
        shared_bytes = driver.utils.get_device_properties(index)["max_shared_mem"]
    card = torch.cuda.get_device_properties(index)
    return Target(card.name, gpu.backend, gpu.arch, card.multi_processor_count, shared_bytes, gpu.warp_size, index)
