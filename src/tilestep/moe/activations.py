"""An expert applies one of these activations between its two matmuls."""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, UnsupportedType


def _times_sigmoid(values: Tensor, argument: Tensor) -> Tensor:
    # Spelled out, since PyTorch's own rounds the tail of its vectorised loop differently from the rest.
    return values.div(argument.neg().exp_().add_(1))


class _Function(NamedTuple):
    """A gated expert computes `act(gate) * (up + up_offset)`, and one that is not gated `act(up)`."""

    act: Callable[[Tensor], Tensor]
    up_offset: float = 0
    default_limit: float = math.inf


# An activation that is listed here is also tested.
ACTIVATIONS = {
    "silu": _Function(lambda z: _times_sigmoid(z, z)),
    "gelu": _Function(lambda z: z.mul(0.5**0.5).erf_().add_(1).mul_(z).mul_(0.5)),
    "gelu_tanh": _Function(lambda z: _times_sigmoid(z, (z * z * 0.044715 + 1) * z * (8 / math.pi) ** 0.5)),
    "relu2": _Function(lambda z: z.relu().square_()),
    "swigluoai": _Function(lambda z: _times_sigmoid(z, z * 1.702), up_offset=1, default_limit=7.0),
}


class Activation(NamedTuple):
    name: str = "silu"
    limit: float = math.inf  # It caps the gate, and clamps up on both sides.

    @classmethod
    def of(cls, name: object, swiglu_limit: object) -> "Activation":
        """Check the arguments that a user gave, and return their activation."""
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise Unsupported(f"activation is {name!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
        if swiglu_limit is None:
            return cls(name, ACTIVATIONS[name].default_limit)
        if isinstance(swiglu_limit, bool) or not isinstance(swiglu_limit, Real):
            raise UnsupportedType(f"swiglu_limit must be a number or None, got {type(swiglu_limit).__name__}")
        if not (limit := float(swiglu_limit)) > 0:
            raise Unsupported(f"swiglu_limit is {swiglu_limit}; expected a positive number, or None for the default")
        return cls(name, math.inf if limit > torch.finfo(torch.float32).max else limit)

    def check_serves(self, name: str, gated: bool) -> None:
        if not gated and ACTIVATIONS[self.name].up_offset:
            raise Unsupported(f"activation is {self.name!r}, which needs gated experts, and {name} is not gated")
        if not gated and self.limit != math.inf:
            raise Unsupported(f"swiglu_limit is {self.limit:g}, which needs gated experts, and {name} is not gated")

    def apply(self, first: Tensor, up: Tensor | None = None) -> Tensor:
        """Activate in fp32, for the "torch" back end. `first` is the gate, or else all that there is."""
        act, up_offset, _ = ACTIVATIONS[self.name]
        if up is None:
            return act(first)
        if self.limit != math.inf:
            first, up = first.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return act(first).mul_(up + up_offset if up_offset else up)
