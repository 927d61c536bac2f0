"""The kernel launches of one call, in order, and the scratch that passes between them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tilestep._core.intmath import round_up
from tilestep._core.sizes import at_least, at_most
from tilestep._runtime.launch import Launch, Pointer, Wait
from tilestep._runtime.target import Target

_MAX_PROGRAMS = 2**31 - 2**16  # This leaves room for a looping program to step past the last job.
_SCRATCH_ALIGNMENT = 128


class Pipeline:
    """A planner adds launches to it. Grids, scratch and run-time arguments may depend on the sizes of the batch."""

    def __init__(self, target: Target, device: torch.device) -> None:
        self.target, self.device = target, device
        self.launches: list[Launch] = []
        self.variants: list[Launch] = []  # Compiled now, for the other size classes of this layer, and never run.
        self.scratch_bytes = 0
        self._written: set[Pointer] = set()
        self._complete: set[Pointer] = set()  # Written by a kernel that has ended before the next one can start.

    def scratch(self, dtype: torch.dtype, count: int, aligned: bool = True) -> Pointer:
        """Room for `count` elements. All of a call's scratch is one allocation."""
        offset, nbytes = self.scratch_bytes, round_up(at_least(count, 1) * dtype.itemsize, _SCRATCH_ALIGNMENT)
        self.scratch_bytes = offset + nbytes
        return Pointer(None, dtype, aligned, offset, nbytes)

    def add(
        self, launch: Launch, *, writes: Iterable[Pointer] = (), reads_early: Iterable[Pointer | None] = ()
    ) -> None:
        """`reads_early` is what the kernel reads before it waits. An earlier launch must name that in its `writes`.

        If A writes a list and B waits first, then C may read the list early: C starts only after B has seen A end.
        """
        _check_programs(launch.grid[0])
        if launch.wait is not Wait.LATE:
            self._complete |= self._written
        if any(region is not None and region not in self._complete for region in reads_early):
            raise RuntimeError(f"{launch.kernel.__name__} would read, before it waits, what is still being written")
        self._written.update(writes)
        self.launches.append(launch)

    def build(self) -> Callable[..., None]:
        """Compile the kernels, and return the function that launches them."""
        from tilestep._runtime.programs import build_program  # It imports Triton.

        return build_program(self)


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


def _check_programs(count: int) -> None:
    if count > _MAX_PROGRAMS:
        raise ValueError(f"this call needs {count} programs, and a device runs {_MAX_PROGRAMS}; split it")
