"""Which back end serves a device, and what the kernels may assume of it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType

import torch

from tilestep._core.checks import Unsupported
from tilestep._core.extras import release
from tilestep._runtime.plans import forget_plans

BACKENDS = ("torch", "triton", "ascend")
_OLDEST_TRITON = {"triton": (3, 6), "ascend": (3, 2)}
UNIFIED_BUFFER = 192 * 1024  # The on-chip memory of an Ascend vector core, on A2 and A3.


class BackendError(Unsupported):
    """The back end cannot serve this call on this machine."""


@dataclass(frozen=True)
class Target:
    """The device that tiles are chosen for and kernels are compiled for."""

    name: str
    vendor: str  # Triton's "cuda", "hip" or "npu", or "interpreter".
    arch: int | str
    cores: int  # On Ascend the vector cores, of which there are two to a matrix core.
    shared_bytes: int
    warp_size: int = 32
    index: int | None = None  # The device that launches go to, if there is one.
    ascend: bool = False  # Ascend's kernels and tiles, which a GPU and the interpreter can run too.

    @property
    def has_ptx(self) -> bool:
        return self.vendor == "cuda" and not self.ascend

    @property
    def has_e4m3(self) -> bool:
        """Whether it converts and multiplies `float8_e4m3fn` itself. AMD's gfx942 has another kind of e4m3."""
        return self.has_ptx and int(self.arch) >= 89

    @property
    def is_large(self) -> bool:
        """Whether a core has as much shared memory as an H100's."""
        return self.shared_bytes > 200_000

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's matrix instruction, which goes on reading its registers after it was issued."""
        return self.has_ptx and self.arch == 90

    @property
    def chip(self) -> str | None:
        """The Ascend generation, as `select_comm_method` takes it."""
        return None if self.vendor != "npu" else "a2" if str(self.arch).startswith("Ascend910B") else "a3"

    @property
    def supports_pdl(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.has_ptx and int(self.arch) >= 90

    @property
    def largest_cluster(self) -> int:
        """How many programs can be made to run at the same time, so that they may wait for each other."""
        launches = self.has_ptx and int(self.arch) // 10 in (9, 10) and _triton_compat().has_tested_launcher()
        return 4 if launches or self.vendor == "interpreter" else 1


# The interpreter takes an H100's tiles, so that it tests the indexing that a GPU runs.
INTERPRETER = Target("interpreter", "interpreter", 0, 132, 232448)
_assumed: list[Target] = []


@contextmanager
def assume(target: Target) -> Iterator[None]:
    """Make the kernel back ends compile for `target` and run nothing, whatever device the tensors are on."""
    forget_plans()
    _assumed.append(target)
    try:
        yield
    finally:
        _assumed.pop()
        forget_plans()


def check_backend(backend: object) -> str | None:
    if backend is None or (isinstance(backend, str) and backend in BACKENDS):
        return backend
    raise ValueError(f"backend is {backend!r}; expected None or one of {', '.join(map(repr, BACKENDS))}")


def choose_backend(backend: object, device: torch.device) -> str:
    return check_backend(backend) or {"cuda": "triton", "npu": "ascend"}.get(device.type, "torch")


def kernel_target(backend: object, device: torch.device) -> Target | None:
    """The target of the kernels that serve `device`, or None where plain PyTorch does."""
    chosen = choose_backend(backend, device)
    if chosen == "torch":
        return None
    triton = _import_triton(chosen, _OLDEST_TRITON[chosen if device.type != "cuda" else "triton"])
    if _assumed:
        return _assumed[-1]
    if _triton_compat().is_interpreting():
        if release(triton.__version__) < _OLDEST_TRITON["triton"]:
            raise BackendError(
                f"TRITON_INTERPRET=1 needs plain Triton 3.6 or later, but {triton.__version__} is installed; "
                "triton-ascend's interpreter cannot run these kernels"
            )
        if device.type != "cpu":
            raise BackendError(f"TRITON_INTERPRET=1 runs kernels on CPU tensors, but these are on {device}")
        # Ascend's kernels get few cores here, so that their programs loop even in a small test.
        return _with_ascend_tiles(INTERPRETER, 4) if chosen == "ascend" else INTERPRETER
    if device.type == "cuda":
        return _with_ascend_tiles(_gpu_target(device.index), 48) if chosen == "ascend" else _gpu_target(device.index)
    if device.type == "npu" and chosen == "ascend":
        return _npu_target(device.index)
    needed = "an NPU" if chosen == "ascend" else "a GPU"
    raise BackendError(
        f'backend "{chosen}" needs tensors on {needed}, but these are on {device}; '
        'pass backend="torch", or set TRITON_INTERPRET=1 before starting Python'
    )


def gpu_target(operator: str, backend: object, device: torch.device) -> Target | None:
    """`kernel_target`, for an operator that has no kernels for Ascend."""
    if (target := kernel_target(backend, device)) is not None and target.ascend:
        raise BackendError(f'backend "ascend" does not serve {operator}; pass backend="torch"')
    return target


def _import_triton(backend: str, oldest: tuple[int, int]) -> ModuleType:
    wanted = ".".join(map(str, oldest))
    package = f"triton-ascend {wanted} or later"
    if oldest == _OLDEST_TRITON["triton"]:
        package = f"Triton {wanted} or later (torch 2.10 brings it)"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise BackendError(
            f'backend "{backend}" needs {package}, and none is installed; install it or pass backend="torch"'
        ) from error
    if release(triton.__version__) < oldest:
        raise BackendError(
            f'backend "{backend}" needs {package}, but {triton.__version__} is installed; '
            'upgrade or pass backend="torch"'
        )
    return triton


def _triton_compat() -> ModuleType:
    """Import `triton_compat` on first use, since it imports Triton and tilestep must load without that."""
    return importlib.import_module("tilestep._runtime.triton_compat")


@cache
def _with_ascend_tiles(host: Target, cores: int) -> Target:
    return replace(host, cores=cores, shared_bytes=UNIFIED_BUFFER, ascend=True)


@cache
def _gpu_target(index: int) -> Target:
    with torch.cuda.device(index):
        gpu, properties = _triton_compat().describe_device(index)
    card, shared_bytes = torch.cuda.get_device_properties(index), properties["max_shared_mem"]
    return Target(card.name, gpu.backend, gpu.arch, card.multi_processor_count, shared_bytes, gpu.warp_size, index)


@cache
def _npu_target(index: int) -> Target:
    if not _triton_compat().HAS_ASCEND:
        version = importlib.import_module("triton").__version__
        raise BackendError(
            f"NPU tensors need triton-ascend, but plain Triton {version} is installed; "
            'replace it or pass backend="torch"'
        )
    importlib.import_module("torch_npu")  # Without CANN this import breaks torch, so nothing else may make it.
    with torch.get_device_module("npu").device(index):
        npu, properties = _triton_compat().describe_device(index)
    return ascend_target(npu.arch, properties["num_vectorcore"], index)


def ascend_target(chip: str, cores: int, index: int | None = None) -> Target:
    return Target(chip, "npu", chip, cores, UNIFIED_BUFFER, 0, index, ascend=True)
