"""A head's int8 copy, and a bound on how far each of its logits can be from the exact one."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.linear.shortlist.head import check_weight

MAX_TOP_K = 64
# x is rounded to two int8 numbers, of which the second counts in this many parts of the first one's step.
FINE_STEPS = 254
_ROWS_AT_ONCE = 8192


class ScreenedHead(NamedTuple):
    """A model's head, with an int8 copy. The copy's logit r of any x is within |x| radii[r] of the exact one."""

    weight: Tensor  # [vocabulary, hidden]. It is not copied.
    codes: Tensor  # [vocabulary, hidden], int8
    scales: Tensor  # [vocabulary], fp32
    radii: Tensor  # [vocabulary], fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> "ScreenedHead":
        rows, hidden = check_weight(weight)
        scales, radii = (weight.new_empty(rows, dtype=torch.float32) for _ in range(2))
        head = cls(weight.detach(), weight.new_empty(rows, hidden, dtype=torch.int8), scales, radii)
        head.refresh()
        return head

    @torch.no_grad()
    def refresh(self) -> None:
        """Quantise the weight again after it has changed. This works in place, so a captured graph stays valid.

        By Cauchy and Schwarz, a row's rounding moves its logit by at most |x| times the length of its errors. The rest
        of a radius covers the rounding of x, and that of a sum in fp32 in any order.
        """
        hidden = self.weight.shape[1]
        share = hidden**0.5 / (127 * (2 * FINE_STEPS - 8)) + (hidden + 8) * 2**-23
        for stored, codes, scales, radii in zip(*(tensor.split(_ROWS_AT_ONCE) for tensor in self), strict=True):
            weight = stored.float()
            scales.copy_(weight.abs().amax(1) / 127)
            steps = (weight / scales[:, None]).nan_to_num(0, 0, 0)
            codes.copy_(steps.round().clamp(-127, 127))
            errors = (steps - codes).norm(dim=1)
            radii.copy_((errors + share * (steps.norm(dim=1) + errors)) * 1.001 * scales)
