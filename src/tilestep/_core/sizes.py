"""Stand-ins for the tensors and sizes of a call, so that one plan can serve many batch sizes.

A planner is ordinary code that reads `x.shape[0]`, but what it gets is a `Size`. Arithmetic on a `Size` is recorded,
and is done again at each launch. Branching on one records a guard, as in torch.compile: `if tokens <= 64` makes a plan
that serves only the calls which give the same answer. A `Size` never turns into an int by accident, so a plan cannot
hold a token count that it did not ask about.

Planners annotate both kinds of stand-in as what they stand for, `int` and `Tensor`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

# The expressions that a plan depends on, by their source text.
Guards = dict[str, "Size"]


def _binary(template: str, function: Callable[[int, int], int], identity: int | None = None) -> Callable[..., "Size"]:
    def method(self: "Size", other: Any) -> "Size":
        if not isinstance(other, int | Size):
            return NotImplemented
        if type(other) is type(self.example) is int and other == identity:
            return self
        return Size(function(self.example, example_of(other)), template, (self, other), self.guards)

    return method


class Size:
    """An integer that changes from call to call. `example` is its value in the call that is being planned."""

    def __init__(self, example: int, template: str, operands: tuple[Any, ...], guards: Guards) -> None:
        self.example, self.template, self.operands, self.guards = example, template, operands, guards
        self.text: str = template.format(*(f"({o.text})" if isinstance(o, Size) else o for o in operands))

    __add__ = __radd__ = _binary("{} + {}", lambda a, b: a + b, identity=0)
    __mul__ = __rmul__ = _binary("{} * {}", lambda a, b: a * b, identity=1)
    __sub__ = _binary("{} - {}", lambda a, b: a - b)
    __rsub__ = _binary("{1} - {0}", lambda a, b: b - a)
    __floordiv__ = _binary("{} // {}", lambda a, b: a // b, identity=1)
    __mod__ = _binary("{} % {}", lambda a, b: a % b)
    __lt__ = _binary("{} < {}", lambda a, b: a < b)
    __le__ = _binary("{} <= {}", lambda a, b: a <= b)
    __gt__ = _binary("{} > {}", lambda a, b: a > b)
    __ge__ = _binary("{} >= {}", lambda a, b: a >= b)
    __eq__ = _binary("{} == {}", lambda a, b: a == b)  # type: ignore[assignment]
    __ne__ = _binary("{} != {}", lambda a, b: a != b)  # type: ignore[assignment]
    at_least = _binary("{0} if {0} > {1} else {1}", max)
    at_most = _binary("{0} if {0} < {1} else {1}", min)

    def __neg__(self) -> "Size":
        return Size(-self.example, "-{}", (self,), self.guards)

    def __bool__(self) -> bool:
        return bool(exact(self if isinstance(self.example, bool) else self != 0))  # type: ignore[arg-type]

    def bit_length(self) -> int:
        return exact(Size(self.example.bit_length(), "{}.bit_length()", (self,), self.guards))  # type: ignore[arg-type]

    def __index__(self) -> NoReturn:
        raise RuntimeError(f"{self.text} changes from call to call; use exact() to plan for one value of it")

    def __repr__(self) -> str:
        return repr(self.example)


def example_of(value: Any) -> int:
    """The value in the call that is being planned. No result may depend on it."""
    return value.example if isinstance(value, Size) else value


def exact(value: int) -> int:
    """The value as a plain int. The plan then serves that value alone, so use this only for a layer's own sizes."""
    if isinstance(value, Size):
        value.guards.setdefault(value.text, value)
    return example_of(value)


def at_least(value: Any, floor: Any) -> int:
    """Return `max(value, floor)`, computed at each launch. The built-in would make a plan for each outcome."""
    return value.at_least(floor) if isinstance(value, Size) else max(value, floor)  # type: ignore[return-value]


def at_most(value: Any, ceiling: Any) -> int:
    """Return `min(value, ceiling)`, computed at each launch."""
    return value.at_most(ceiling) if isinstance(value, Size) else min(value, ceiling)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """What a planner may know of a tensor. `operand` is the tensor's position among the values of the call."""

    operand: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool  # Whether its address is a multiple of 16 bytes.
    layout = torch.strided

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize
