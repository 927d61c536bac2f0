"""The public function of a `ScreenedHead`."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import UnsupportedType, check_int
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import gpu_target
from tilestep.linear.screen import torch_backend
from tilestep.linear.screen.head import MAX_TOP_K, ScreenedHead, check_head
from tilestep.linear.shortlist.head import check_tokens


class ScreenCall(NamedTuple):
    x: Tensor
    weight: Tensor
    codes: Tensor
    scales: Tensor
    radii: Tensor
    top_k: int
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None


def screened_logits(
    x: Tensor, head: ScreenedHead, top_k: int = 1, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """Return logits whose `top_k` largest are always those of `x @ head.weight.T`, from half of its bytes.

    x is [tokens, hidden] in the weight's dtype, and the result is [tokens, vocabulary] in that dtype. A logit that
    could be among a token's `top_k` largest, or tie with one, is exact. The others are those of int8 weights, and are
    smaller. So use it for greedy or top-k sampling, and not for log probabilities.
    """
    if not isinstance(head, ScreenedHead):
        raise UnsupportedType(f"head must be a ScreenedHead, got {type(head).__name__}")
    return _operator(ScreenCall(
        x=x, weight=head.weight, codes=head.codes, scales=head.scales, radii=head.radii, top_k=top_k, out=out,
        backend=backend,
    ))  # fmt: skip


def _check(call: ScreenCall) -> None:
    check_head(call)
    check_int("top_k", call.top_k, 1, MAX_TOP_K)
    check_tokens(call)


def _plan(call: Any) -> Implementation:
    if (target := gpu_target("screened_logits", call.backend, call.x.device)) is None:
        return torch_backend.run
    from tilestep.linear.screen.launcher import plan  # It imports Triton.

    return plan(call, target)


_operator = Operator(
    ScreenCall,
    name="screened_logits",
    check=_check,
    plan=_plan,
    varying=("x", "top_k", "out"),
    outputs={"out": lambda call: call.x.new_empty((call.x.size(0), call.weight.size(0)))},
    mutated=("out",),
)
