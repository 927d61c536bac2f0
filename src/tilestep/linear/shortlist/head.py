"""A head's 4-bit copy, and how far its logits may be from the exact ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, MAX_COUNT, Unsupported, check_int, check_optional, check_tensor

MAX_HIDDEN = 16384
# Rounding a row to steps of s gives its logit an error whose standard deviation is s |x| / sqrt(12). A row is computed
# again unless it lies this many of those below another row, and as many of that row's too.
DEVIATIONS = 2.5
# x is rounded to int8, and each of its errors is multiplied by a code. This bounds the mean of the codes' squares.
CODE_POWER = 9.0
_ROWS_AT_ONCE = 8192


class ShortlistHead(NamedTuple):
    """A model's head, with a 4-bit copy. Byte j of a row has column j and, in its low half, column hidden / 2 + j."""

    weight: Tensor  # [vocabulary, hidden]. It is not copied.
    codes: Tensor  # [vocabulary, hidden / 2], int8
    scales: Tensor  # [vocabulary], fp32

    @classmethod
    def quantize(cls, weight: Tensor) -> "ShortlistHead":
        rows, hidden = check_weight(weight)
        codes, scales = (
            weight.new_empty(rows, hidden // 2, dtype=torch.int8),
            weight.new_empty(rows, dtype=torch.float32),
        )
        head = cls(weight.detach(), codes, scales)
        head.refresh()
        return head

    @torch.no_grad()
    def refresh(self) -> None:
        """Quantise the weight again after it has changed. This works in place, so a captured graph stays valid."""
        for weight, codes, scales in zip(*(tensor.split(_ROWS_AT_ONCE) for tensor in self), strict=True):
            scales.copy_(weight.abs().amax(1).float() / 7)
            high, low = (weight / scales[:, None]).nan_to_num(0, 0, 0).round().to(torch.int8).chunk(2, 1)
            codes.copy_(high << 4 | low & 15)


def check_tokens(call: Any) -> None:
    """Check a call's `x` and `out` against its head's `weight`."""
    (rows, hidden), weight = call.weight.shape, call.weight
    check_tensor("x", call.x, (weight.dtype,), ("tokens", hidden), device=weight.device)
    tokens = check_int("the number of tokens", call.x.shape[0], 0, MAX_COUNT)
    check_optional("out", call.out, (weight.dtype,), (tokens, rows), device=weight.device)


def check_weight(weight: Tensor) -> tuple[int, int]:
    """Return the sizes of the vocabulary and of a row."""
    check_tensor("weight", weight, FLOATS, ("vocabulary", "hidden"))
    return check_int("the size of the vocabulary", weight.shape[0], 1, MAX_COUNT), check_hidden_size(weight.shape[1])


def check_hidden_size(size: int) -> int:
    if check_int("the hidden size", size, 32, MAX_HIDDEN) % 32:
        raise Unsupported(f"the hidden size is {size}; expected a multiple of 32")
    return size
