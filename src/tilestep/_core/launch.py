"""Describing a kernel launch: its grid, its operands, and what the compiler may assume of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilestep._core.intmath import round_up
from tilestep._core.plans import ALIGNMENT
from tilestep._core.target import Target

_MAX_PROGRAMS = 2**31 - 2**16  # With room for a looping program to step past the last.


@dataclass(frozen=True)
class Pointer:
    """The address of one of a program's operands, or of a region of it."""

    operand: int
    dtype: torch.dtype
    aligned: bool = False
    region: slice | None = None  # Bytes of a scratch operand.

    @property
    def offset(self) -> int:
        return self.region.start if self.region else 0


@dataclass(frozen=True)
class Fixed:
    """A scalar that is compiled in, although its parameter may also take a run-time value."""

    value: int


@dataclass(frozen=True)
class Multiple:
    """A run-time integer that is always a multiple of `of`."""

    value: int
    of: int


class Operands:
    """Names the tensors that a program will be called with, in order."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._found = {name: (index, value) for index, (name, value) in enumerate(zip(names, values, strict=True))}

    @classmethod
    def of(cls, call: Any, out: Tensor) -> "Operands":
        """For `program(*call, out)`. The last operand is named "result"."""
        return cls((*call._fields, "result"), (*call, out))

    def pointer(self, name: str, aligned: bool = False) -> Pointer | None:
        return None if self._found[name][1] is None else self.required(name, aligned)

    def required(self, name: str, aligned: bool = False) -> Pointer:
        index, tensor = self._found[name]
        return Pointer(index, tensor.dtype, aligned)


class Scratch:
    """Lays out the regions of one byte buffer, so that a call allocates once."""

    def __init__(self, operand: int) -> None:
        self.operand = operand
        self.size = 0

    def take(self, dtype: torch.dtype, count: int) -> Pointer:
        start = self.size
        self.size += round_up(max(count, 1) * dtype.itemsize, 128)
        return Pointer(self.operand, dtype, True, slice(start, self.size))


def is_aligned(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.data_ptr() % ALIGNMENT == 0


def stride_of(tensor: Tensor | None, axis: int = 0) -> int:
    """The stride of an optional tensor, and 0 for an axis of one element, whose stride means nothing."""
    return 0 if tensor is None or tensor.shape[axis] == 1 else tensor.stride(axis)


@dataclass(frozen=True)
class Launch:
    """One kernel launch, with everything but its addresses.

    An argument is a Pointer, None, a Fixed, a Multiple, or a plain value: a constant where the parameter is a
    `tl.constexpr`, and otherwise a run-time scalar (or a tuple of them) of the parameter's annotated type.
    """

    kernel: Any
    grid: tuple[int, ...]
    args: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    chained: bool = False  # The kernel calls `wait_for_previous` before it touches what earlier kernels wrote.


def shared_out(kernel: Any, jobs: int, args: Mapping[str, Any], target: Target, matrix: bool = False) -> Launch:
    """A launch of a kernel that loops over `jobs_of`.

    A GPU gets a program for each job. Ascend, whose grids end at 65,535, gets one for each vector or `matrix` core.
    """
    check_programs(jobs)
    if not target.ascend:
        return Launch(kernel, (jobs,), {**args, "jobs": None})
    return Launch(kernel, (min(jobs, target.cores // (2 if matrix else 1)),), {**args, "jobs": jobs})


def check_programs(count: int) -> None:
    if count > _MAX_PROGRAMS:
        raise ValueError(f"this call needs {count} programs, and a device runs {_MAX_PROGRAMS}; split it")


def is_constant(parameter: Any, value: Any) -> bool:
    return parameter.is_constexpr or value is None or isinstance(value, Fixed)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Fixed | Multiple) else value
