"""The weights between a delta-rule layer's input projections and its output projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, check_device, check_int, check_optional, check_tensor
from tilestep._runtime.plans import Bundle, Packed
from tilestep.recurrent.conv.arguments import MAX_WIDTH
from tilestep.recurrent.gated_delta.heads import Heads


class GatedDeltaWeights(Bundle):
    """Wraps a layer's small weights without copying them. With Hk key heads of size K and Hv value heads of size V:

    conv_weight is [2 Hk K + Hv V, width] and conv_bias has as many rows, both always in plain q|k|v order. A_log and
    dt_bias are [Hv], and norm_weight is [V]. `gate` is the activation of z, "silu" or "sigmoid". `interleaved` says
    that the projections give q|k|v|z and b|a within each key head, as Qwen3-Next's do. `allow_negative_eigenvalues`
    doubles beta.
    """

    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_bias: Tensor | None
    _heads: Heads

    def __init__(
        self,
        conv_weight: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        norm_weight: Tensor,
        *,
        num_k_heads: int,
        num_v_heads: int,
        head_k_dim: int,
        head_v_dim: int,
        conv_bias: Tensor | None = None,
        eps: float = 1e-6,
        gate: str = "silu",
        interleaved: bool = False,
        allow_negative_eigenvalues: bool = False,
    ) -> None:
        self.conv_weight, self.A_log, self.dt_bias = conv_weight, A_log, dt_bias
        self.norm_weight, self.conv_bias = norm_weight, conv_bias
        self._heads = Heads(
            num_k_heads=num_k_heads, num_v_heads=num_v_heads, head_k_dim=head_k_dim, head_v_dim=head_v_dim, eps=eps,
            gate=gate, interleaved=interleaved, allow_negative_eigenvalues=allow_negative_eigenvalues,
        )  # fmt: skip
        if not torch.compiler.is_dynamo_compiling():  # The operator checks again when it runs.
            self._heads = self._heads.checked()
            self._check()

    def to(self, device: torch.device | str | int) -> "GatedDeltaWeights":
        """The same weights on `device`. Tensors that are there already are not copied."""
        check_device(device)
        *tensors, heads = self._operands()
        return self._unchecked(*[None if tensor is None else tensor.to(device) for tensor in tensors], heads)

    @property
    def num_k_heads(self) -> int:
        return self._heads.num_k_heads

    @property
    def num_v_heads(self) -> int:
        return self._heads.num_v_heads

    @property
    def head_k_dim(self) -> int:
        return self._heads.head_k_dim

    @property
    def head_v_dim(self) -> int:
        return self._heads.head_v_dim

    @property
    def eps(self) -> float:
        return self._heads.eps

    @property
    def gate(self) -> str:
        return self._heads.gate

    @property
    def interleaved(self) -> bool:
        return self._heads.interleaved

    @property
    def allow_negative_eigenvalues(self) -> bool:
        return self._heads.allow_negative_eigenvalues

    @property
    def device(self) -> torch.device:
        return self.conv_weight.device

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._heads._asdict().items())
        return f"GatedDeltaWeights({options}, width={self._width}, device={self.device})"

    # What follows is for the rest of tilestep.

    @property
    def _width(self) -> int:
        return self.conv_weight.shape[1]

    def _check(self) -> None:
        heads = self._heads.checked()
        check_tensor("conv_weight", self.conv_weight, FLOATS, (heads.conv_dim, "width"))
        check_int("the width of conv_weight", self._width, 1, MAX_WIDTH)
        check_tensor("A_log", self.A_log, FLOATS, (heads.num_v_heads,), device=self.device)
        check_tensor("dt_bias", self.dt_bias, FLOATS, (heads.num_v_heads,), device=self.device)
        check_tensor("norm_weight", self.norm_weight, FLOATS, (heads.head_v_dim,), device=self.device)
        check_optional("conv_bias", self.conv_bias, FLOATS, (heads.conv_dim,), device=self.device)

    def _operands(self) -> tuple[Any, ...]:
        return self.conv_weight, self.A_log, self.dt_bias, self.norm_weight, self.conv_bias, self._heads

    def _operand_names(self) -> list[str]:
        return ["conv_weight", "A_log", "dt_bias", "norm_weight", "conv_bias", "heads"]

    def _for_planner(self, operands: Sequence[Any]) -> "GatedDeltaWeights":
        return self._unchecked(*operands)

    @classmethod
    def _unchecked(cls, *operands: Any) -> "GatedDeltaWeights":
        """Build weights from `_operands` with no checks, for hot paths. An operator checks them when it plans."""
        new = cls.__new__(cls)
        new.conv_weight, new.A_log, new.dt_bias, new.norm_weight, new.conv_bias, new._heads = operands
        return new

    def _pack(self) -> Packed:
        *tensors, (k_heads, v_heads, k_dim, v_dim, eps, gate, interleaved, negative) = self._operands()
        return gate, tensors, [k_heads, v_heads, k_dim, v_dim, int(interleaved), int(negative)], [eps]

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        k_heads, v_heads, k_dim, v_dim, interleaved, negative = integers
        heads = Heads(k_heads, v_heads, k_dim, v_dim, floats[0], key, bool(interleaved), bool(negative))
        return cls._unchecked(*tensors, heads)
