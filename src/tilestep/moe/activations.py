"""What an expert applies between its two matmuls."""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor


def _silu(gate: Tensor, up: Tensor) -> Tensor:
    # Spelled out, since PyTorch's silu rounds the tail of its vectorised loop differently from the rest.
    return gate.div(gate.neg().exp_().add_(1)).mul_(up)


# Each takes the gate and up values, in fp32 and already limited. An activation that is listed here is also tested.
ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"silu": _silu}


class Activation(NamedTuple):
    name: str = "silu"
    limit: float = math.inf  # It caps the gate, and clamps up on both sides.

    @classmethod
    def of(cls, name: object, swiglu_limit: object) -> "Activation":
        """From the arguments that a user gave, which it checks."""
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise ValueError(f"activation is {name!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
        if swiglu_limit is None:
            return cls(name)
        if isinstance(swiglu_limit, bool) or not isinstance(swiglu_limit, Real):
            raise TypeError(f"swiglu_limit must be a number or None, got {type(swiglu_limit).__name__}")
        if not (limit := float(swiglu_limit)) > 0:
            raise ValueError(f"swiglu_limit is {swiglu_limit}; expected a positive number, or None for no limit")
        return cls(name, math.inf if limit > torch.finfo(torch.float32).max else limit)

    @property
    def swiglu_limit(self) -> float | None:
        """The limit as the public functions take it."""
        return None if self.limit == math.inf else self.limit

    def apply(self, gate: Tensor, up: Tensor) -> Tensor:
        """For the "torch" back end."""
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return ACTIVATIONS[self.name](gate, up)
