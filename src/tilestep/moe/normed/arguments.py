"""This module holds the arguments of `norm_moe_block`, and checks them."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    check_flag,
    check_int,
    check_optional,
    check_positive,
    check_tensor,
)
from tilestep.moe.arguments import BlockCall, check_block
from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights

MAX_HIDDEN = 32768  # A program holds a whole token.


class NormBlockCall(NamedTuple):
    x: Tensor
    residual: Tensor
    norm_weight: Tensor
    eps: float
    gemma: bool
    router: Router
    weights: ExpertWeights
    shared: ExpertWeights | None
    shared_gate: Tensor | None
    activation_name: str
    swiglu_limit: float | None
    expert_map: Tensor | None
    padding_mask: Tensor | None
    out: Any  # These two are tensors, or None until the operator allocates them.
    residual_out: Any
    backend: str | None
    static_weights: bool

    def block(self, x: Tensor) -> BlockCall:
        """Return the call that is left once `x` has been normalised."""
        kept = {name: value for name, value in self._asdict().items() if name in BlockCall._fields}
        return BlockCall(**kept, active_mask=None, counts=None)._replace(x=x)


def check_norm_block(call: NormBlockCall) -> None:
    x = call.x
    check_block(call.block(x))
    check_int("the hidden size", x.shape[1], 1, MAX_HIDDEN)
    check_tensor("residual", call.residual, (x.dtype,), x.shape, device=x.device)
    check_optional("residual_out", call.residual_out, (x.dtype,), x.shape, device=x.device)
    check_tensor("norm_weight", call.norm_weight, FLOATS, (x.shape[1],), device=x.device)
    check_flag("gemma", call.gemma)
    check_positive("eps", call.eps)
