"""The kernel launches of one call, in order, and the scratch that passes between them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from tilestep._core.checks import Unsupported
from tilestep._core.intmath import round_up
from tilestep._core.sizes import at_least, at_most
from tilestep._runtime.launch import Launch, Pointer, Wait, pointers_in
from tilestep._runtime.target import Target

_MAX_PROGRAMS = 2**31 - 2**16  # This leaves room for a looping program to step past the last job.
_SCRATCH_ALIGNMENT = 128


class Pipeline:
    """The launches and scratch that a planner builds for a call. Grids and arguments may depend on the batch's sizes.

    `static_weights` is the caller's word that no kernel which may still be running writes the weights.
    """

    def __init__(self, target: Target, device: torch.device, static_weights: bool = False) -> None:
        self.target, self.device, self.static_weights = target, device, static_weights
        self.launches: list[Launch] = []
        self.variants: list[Launch] = []  # Compiled now, for the other size classes of this layer, and never run.
        self.scratch_bytes = 0
        self._writes: list[set[object]] = []  # For each launch, what it declared.

    def scratch(self, dtype: torch.dtype, count: int, aligned: bool = True) -> Pointer:
        """Reserve scratch for `count` elements. All of a call's scratch is one allocation."""
        offset, nbytes = self.scratch_bytes, round_up(at_least(count, 1) * dtype.itemsize, _SCRATCH_ALIGNMENT)
        self.scratch_bytes = offset + nbytes
        return Pointer(None, dtype, aligned, offset, nbytes)

    def add(self, launch: Launch, *, writes: Iterable[Pointer] = ()) -> None:
        """Append a launch, and make sure that no kernel can be writing what it reads before it waits.

        If it reads weights early and they are not static, the call's first launch becomes a plain one, which starts
        only after the caller's kernels have ended. Anything else that it reads too early is the planner's fault.
        `writes` must name whatever a later launch reads early.
        """
        _check_programs(launch.grid[0])
        self.launches.append(launch)
        self._writes.append(set(map(_identity, writes)))
        if any(pointers_in(launch.early.weights)) and not self.static_weights:
            self.launches[0] = replace(self.launches[0], wait=Wait.NONE)
        if not all(map(self._is_complete, pointers_in(launch.early.inputs))):
            raise RuntimeError(f"{launch.kernel.__name__} would read, before it waits, what is still being written")

    def _is_complete(self, region: Pointer) -> bool:
        """Whether the region's last writer has ended by the time that the latest launch can start.

        If A writes a list and B waits first, then C may read the list early: C starts only after B has seen A end.
        A tensor that no launch writes comes from the caller's kernel, just before the first launch.
        """
        writer = max((i for i, written in enumerate(self._writes[:-1]) if _identity(region) in written), default=-1)
        if writer < 0 and region.operand is None:
            return False
        *between, reader = self.launches[writer + 1 :]
        return reader.wait is Wait.NONE or any(launch.wait is not Wait.AFTER_TRIGGER for launch in between)

    def build(self) -> Callable[..., None]:
        """Compile the kernels, and return the function that launches them."""
        from tilestep._runtime import compiler, programs  # These import Triton.

        for variant in self.variants:
            compiler.compile_launch(variant, self.target)
        return programs.build_program(self.launches, self.scratch_bytes, self.target, self.device)


def grid_stride_launch(
    kernel: Any, jobs: int, args: Mapping[str, Any], target: Target, *, matrix: bool = False, **options: Any
) -> Launch:
    """A launch of a kernel that loops over `grid_stride_range(jobs)`.

    A GPU gets a program for each job. Ascend, whose grids end at 65,535, gets one for each vector or `matrix` core.
    """
    _check_programs(jobs)
    if not target.ascend:
        return Launch(kernel, (jobs,), {**args, "jobs": None}, **options)
    return Launch(kernel, (at_most(jobs, target.cores // (2 if matrix else 1)),), {**args, "jobs": jobs}, **options)


def _identity(region: Pointer) -> object:
    """Return a key for the memory behind a Pointer. A tensor may have several Pointers, and scratch has one."""
    return region if region.operand is None else region.operand


def _check_programs(count: int) -> None:
    if count > _MAX_PROGRAMS:
        raise Unsupported(f"this call needs {count} programs, and a device runs {_MAX_PROGRAMS}; split it")
