"""Describing a kernel launch: its grid, its arguments, and what the compiler may assume of them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

VARIES = -1  # In place of a stride that the kernel must read from a table, since it differs from expert to expert.
_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of one of a call's tensors or, with no `operand`, of a region of the pipeline's scratch."""

    operand: int | None
    dtype: torch.dtype
    aligned: bool = False  # The kernel is compiled for a multiple of 16 bytes.
    offset: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class Fixed:
    """A value that is compiled in, although its parameter may also take a run-time value."""

    value: Any


@dataclass(frozen=True, eq=False)
class Multiple:
    """A run-time integer that is always a multiple of `of`."""

    value: int
    of: int


@dataclass(frozen=True, eq=False)
class Typed:
    """A run-time scalar inside a tuple, with Triton's name for its type."""

    value: Any
    type: str


class Vector(NamedTuple):
    """An optional tensor of one axis, as one argument."""

    ptr: Pointer | None
    stride: Any

    @classmethod
    def named(cls, name: str, args: Mapping[str, Any]) -> "Vector":
        """Group the `NAME_ptr` and `NAME_stride` of flat arguments, which are those that Ascend's kernels take."""
        return cls(args[f"{name}_ptr"], args[f"{name}_stride"])


class Wait(Enum):
    """Where a kernel waits for the one before it, under programmatic dependent launch (PDL).

    The trigger is CUDA's name for the instruction that lets the next kernel start.
    """

    NONE = auto()  # A plain launch, which starts after the kernel before it has ended.
    BEFORE_TRIGGER = auto()  # The kernel waits, and only then lets the next one start.
    AFTER_TRIGGER = auto()  # The kernel lets the next one start at once, and waits when it needs earlier results.


class Early(NamedTuple):
    """All the memory that a kernel touches before it waits. Each field is a Pointer, or nested tuples with some."""

    weights: Any = ()  # The layer's own tensors, which a caller may declare static.
    inputs: Any = ()  # Any other tensor or scratch. Whatever writes it must have ended before this kernel can start.
    racing: Any = ()  # What may be half written, since the kernel takes it only as a hint or synchronises for itself.


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. `args` go by the names of the kernel's parameters, and spare ones are ignored.

    An argument is a Pointer, None, a Fixed, a Multiple, or a plain value. A plain value is a constant where the
    parameter is a `tl.constexpr`, and otherwise a run-time scalar of the annotated type. An argument may also be a
    tuple or a NamedTuple of these, in which a plain value is an int64 unless it is `Typed`.
    """

    kernel: Any
    grid: tuple[int, ...]
    args: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    wait: Wait = Wait.NONE
    early: Early = field(default_factory=Early)  # By default it touches nothing before it waits.
    registers: int | None = None  # The most that a thread may have on NVIDIA, so that more programs share a core.
    alone: bool = False  # A program claims all of its core's shared memory, so that no other runs beside it.
    cluster: int = 1  # The programs that run together for each place in the grid, up to `Target.largest_cluster`.
    fuses: bool = False  # Whether the compiler may make one fma of a product and a sum, which changes the rounding.


def nested(
    function: Any, args: Mapping[str, Any], *, inherit: Launch | None = None, leave: Sequence[str] = ()
) -> tuple[Any, ...]:
    """Return the tuple with which a kernel calls `function(*arguments)`, so that one launch does the work of several.

    A parameter that `args` lacks takes its value from the launch to `inherit`. `leave` names the last parameters, which
    the calling kernel passes itself. Any other missing name, and any name that the function lacks, is a TypeError.
    """
    parameters = inspect.signature(function.fn).parameters
    names, values = list(parameters)[: len(parameters) - len(leave)], {**(inherit.args if inherit else {}), **args}
    if [*names, *leave] != list(parameters):
        raise TypeError(f"{function.fn.__name__} does not end with the parameters {', '.join(leave)}")
    if unknown := [name for name in args if name not in names]:
        raise TypeError(f"{function.fn.__name__} takes no argument for {', '.join(unknown)}")
    if missing := [name for name in names if name not in values]:
        raise TypeError(f"{function.fn.__name__} needs an argument for {', '.join(missing)}")

    def argument(name: str) -> Any:
        if (value := values[name]) is None or isinstance(value, Pointer | Fixed | Multiple | Typed | tuple):
            return value
        scalar_type = _SCALAR_TYPES.get(str(parameters[name].annotation))
        return Typed(value, scalar_type) if scalar_type else Fixed(value)

    return tuple(map(argument, names))


class OptionalCall(NamedTuple):
    """A kernel makes this call `if call.runs`. Triton 3.6 cannot ask `is None` of a tuple that holds a None."""

    args: tuple[Any, ...] | None
    runs: Fixed

    @classmethod
    def of(cls, args: tuple[Any, ...] | None) -> "OptionalCall":
        return cls(args, Fixed(args is not None))


def pointer(tensor: Any, aligned: bool = False) -> Any:
    """Return the Pointer for one of the tensors that a planner was given, or None for None."""
    return None if tensor is None else Pointer(tensor.operand, tensor.dtype, aligned)


def own_pointer(tensor: Any) -> Any:
    """Return the Pointer for a tensor that belongs to the layer, whose alignment therefore never changes."""
    return pointer(tensor, is_aligned(tensor))


def pointers_in(value: Any) -> Iterator[Pointer]:
    """The Pointers of one argument, which may be a tuple of tuples."""
    if isinstance(value, Pointer):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from pointers_in(item)


def is_aligned(tensor: Any) -> bool:
    """Return whether a planner's tensor starts on a multiple of 16 bytes. None counts as aligned."""
    return tensor is None or tensor.aligned


def stride_of(tensor: Tensor | None, axis: int = 0) -> int:
    """The stride of an optional tensor, and 0 for an axis of one element, whose stride means nothing."""
    return 0 if tensor is None else tensor.stride(axis) * (tensor.shape[axis] != 1)


def same_kind(model: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    """Return `items` as a tuple of `model`'s type, so that a NamedTuple keeps its field names."""
    return getattr(type(model), "_make", tuple)(items)
