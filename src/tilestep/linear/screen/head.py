"""A head's int8 copy, and a bound on how far each of its logits can be from the exact one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, check_tensor
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import kernel_target
from tilestep.linear.screen.bounds import rounding_share
from tilestep.linear.shortlist.head import check_weight

MAX_TOP_K = 64
_ROWS_AT_ONCE = 8192


class ScreenedHead(NamedTuple):
    """A model's head, with an int8 copy. The copy's logit r of any x is within |x| radii[r] of the exact one."""

    weight: Tensor  # [vocabulary, hidden]. It is not copied.
    codes: Tensor  # [vocabulary, hidden], int8
    scales: Tensor  # [vocabulary], fp32
    radii: Tensor  # [vocabulary], fp32

    @classmethod
    def quantize(cls, weight: Tensor, *, backend: str | None = None) -> "ScreenedHead":
        rows, hidden = check_weight(weight)
        scales, radii = (weight.new_empty(rows, dtype=torch.float32) for _ in range(2))
        head = cls(weight.detach(), weight.new_empty(rows, hidden, dtype=torch.int8), scales, radii)
        head.refresh(backend=backend)
        return head

    def refresh(self, *, backend: str | None = None) -> None:
        """Quantise the weight again after it has changed. This works in place, so a captured graph stays valid."""
        _refresh(_RefreshCall(*self, backend))


class _RefreshCall(NamedTuple):
    weight: Tensor
    codes: Tensor
    scales: Tensor
    radii: Tensor
    backend: str | None


def check_head(head: Any) -> tuple[int, int]:
    """Return its rows and columns."""
    (rows, hidden), device = check_weight(head.weight), head.weight.device
    check_tensor("head.codes", head.codes, (torch.int8,), (rows, hidden), device=device)
    for name, vector in (("head.scales", head.scales), ("head.radii", head.radii)):
        check_tensor(name, vector, (torch.float32,), (rows,), device=device)
    if head.codes.stride() != (hidden, 1) or (rows > 1 and (head.scales.stride(0), head.radii.stride(0)) != (1, 1)):
        raise Unsupported("the head's copy is not contiguous; build the head with ScreenedHead.quantize")
    return rows, hidden


@torch.no_grad()
def _refresh_in_torch(call: _RefreshCall) -> None:
    share = rounding_share(call.weight.shape[1])
    for stored, codes, scales, radii in zip(*(tensor.split(_ROWS_AT_ONCE) for tensor in call[:4]), strict=True):
        weight = stored.float()
        scales.copy_(weight.abs().amax(1) / 127)
        steps = (weight / scales[:, None]).nan_to_num(0, 0, 0)
        codes.copy_(steps.round().clamp(-127, 127))
        errors = (steps - codes).norm(dim=1)
        radii.copy_((errors + share * (steps.norm(dim=1) + errors)) * 1.001 * scales)


def _plan_refresh(call: _RefreshCall) -> Implementation:
    check_head(call)
    if (target := kernel_target(call.backend, call.weight.device)) is None or target.ascend:
        return _refresh_in_torch
    from tilestep.linear.screen.launcher import plan_refresh  # It imports Triton.

    return plan_refresh(call, target)


_refresh = Operator(_RefreshCall, plan=_plan_refresh, varying=(), mutated=("codes", "scales", "radii"))
