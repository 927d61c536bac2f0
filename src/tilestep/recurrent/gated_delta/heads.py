"""A layer's heads and options, and where each head lies in the projections' outputs."""

import math
from numbers import Real
from typing import NamedTuple

from tilestep._core.checks import Unsupported, UnsupportedType, check_flag, check_int

MAX_HEADS = 4096
MAX_HEAD_DIM = 256
GATES = ("silu", "sigmoid")


class Columns(NamedTuple):
    """Where key head 0's share of each part starts, and how far the next key head's share lies from it.

    With 2 key heads of 16 and 4 value heads of 32, the plain order has q, k, v and z at 0, 32, 64 and 192, with steps
    of 16 for q and k and 64 for v and z. Interleaved, they are at 0, 16, 32 and 96, and every step is 160.
    """

    k_offset: int
    v_offset: int
    z_offset: int
    key_step: int
    value_step: int
    a_offset: int  # This and `gate_step` count columns of `ba`.
    gate_step: int


class Heads(NamedTuple):
    """The options of a `GatedDeltaWeights` that are not tensors."""

    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    eps: float
    gate: str
    interleaved: bool
    allow_negative_eigenvalues: bool

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.num_v_heads // self.num_k_heads

    @property
    def key_dim(self) -> int:
        return self.num_k_heads * self.head_k_dim

    @property
    def value_dim(self) -> int:
        return self.num_v_heads * self.head_v_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_dim + self.value_dim

    @property
    def max_beta(self) -> float:
        return 2.0 if self.allow_negative_eigenvalues else 1.0

    @property
    def columns(self) -> Columns:
        key, group = self.head_k_dim, self.group
        values = group * self.head_v_dim
        if self.interleaved:
            step = 2 * key + 2 * values
            return Columns(
                k_offset=key, v_offset=2 * key, z_offset=2 * key + values, key_step=step, value_step=step,
                a_offset=group, gate_step=2 * group,
            )  # fmt: skip
        return Columns(
            k_offset=self.key_dim, v_offset=2 * self.key_dim, z_offset=self.conv_dim, key_step=key, value_step=values,
            a_offset=self.num_v_heads, gate_step=group,
        )  # fmt: skip

    def checked(self) -> "Heads":
        """Check the options, and return them as plain Python values."""
        keys = check_int("num_k_heads", self.num_k_heads, 1, MAX_HEADS)
        values = check_int("num_v_heads", self.num_v_heads, 1, MAX_HEADS)
        if values % keys:
            raise Unsupported(f"num_v_heads is {values}; expected a multiple of num_k_heads, {keys}")
        if isinstance(self.eps, bool) or not isinstance(self.eps, Real):
            raise UnsupportedType(f"eps must be a number, got {type(self.eps).__name__}")
        if not 0 <= float(self.eps) < math.inf:
            raise Unsupported(f"eps is {self.eps}; expected a finite number that is not negative")
        if not isinstance(self.gate, str) or self.gate not in (*GATES, "swish"):
            raise Unsupported(f"gate is {self.gate!r}; expected {' or '.join(map(repr, GATES))}")
        return Heads(
            num_k_heads=keys,
            num_v_heads=values,
            head_k_dim=check_int("head_k_dim", self.head_k_dim, 1, MAX_HEAD_DIM),
            head_v_dim=check_int("head_v_dim", self.head_v_dim, 1, MAX_HEAD_DIM),
            eps=float(self.eps),
            gate="silu" if self.gate == "swish" else self.gate,
            interleaved=check_flag("interleaved", self.interleaved),
            allow_negative_eigenvalues=check_flag("allow_negative_eigenvalues", self.allow_negative_eigenvalues),
        )
