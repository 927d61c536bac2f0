"""The public function of a `ShortlistHead`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, UnsupportedType, check_tensor
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import gpu_target
from tilestep.linear.shortlist import torch_backend
from tilestep.linear.shortlist.head import ShortlistHead, check_tokens, check_weight


class ShortlistCall(NamedTuple):
    x: Tensor
    weight: Tensor
    codes: Tensor
    scales: Tensor
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None


def shortlist_logits(
    x: Tensor, head: ShortlistHead, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """Return logits whose argmax is nearly always that of `x @ head.weight.T`, from a quarter of its bytes.

    x is [tokens, hidden] in the weight's dtype, and the result is [tokens, vocabulary] in that dtype. The few logits
    that could be a token's largest are exact, and the others are those of 4-bit weights. So use it to pick drafts, and
    not to sample or to verify.
    """
    if not isinstance(head, ShortlistHead):
        raise UnsupportedType(f"head must be a ShortlistHead, got {type(head).__name__}")
    return _operator(
        ShortlistCall(x=x, weight=head.weight, codes=head.codes, scales=head.scales, out=out, backend=backend)
    )


def _check(call: ShortlistCall) -> None:
    (rows, hidden), weight = check_weight(call.weight), call.weight
    check_tensor("head.codes", call.codes, (torch.int8,), (rows, hidden // 2), device=weight.device)
    check_tensor("head.scales", call.scales, (torch.float32,), (rows,), device=weight.device)
    if call.codes.stride() != (hidden // 2, 1) or (rows > 1 and call.scales.stride(0) != 1):
        raise Unsupported("head.codes or head.scales is not contiguous; build the head with ShortlistHead.quantize")
    check_tokens(call)


def _plan(call: Any) -> Implementation:
    if (target := gpu_target("shortlist_logits", call.backend, call.x.device)) is None:
        return torch_backend.run
    from tilestep.linear.shortlist.launcher import plan  # It imports Triton.

    return plan(call, target)


_operator = Operator(
    ShortlistCall,
    name="shortlist_logits",
    check=_check,
    plan=_plan,
    varying=("x", "out"),
    outputs={"out": lambda call: call.x.new_empty((call.x.size(0), call.weight.size(0)))},
    mutated=("out",),
)
