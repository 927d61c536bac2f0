"""The MoE's limit on a GPU: a kernel that only reads the weights of the experts that a batch touches."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilestep._core.intmath import ceil_div


@triton.jit
def _read_experts(
    w13_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An expert has WORDS words of w2, and twice as many of w13."""
    expert = tl.load(experts_ptr + tl.program_id(1)).to(tl.int64)
    words = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mixed = tl.load(w2_ptr + expert * WORDS + words, mask=words < WORDS, other=0)
    mixed ^= tl.load(w13_ptr + 2 * expert * WORDS + words, mask=words < WORDS, other=0)
    mixed ^= tl.load(w13_ptr + (2 * expert + 1) * WORDS + words, mask=words < WORDS, other=0)
    # Almost never true, but it keeps the loads.
    tl.store(sink_ptr + words * 0, mixed, mask=mixed == 0x5EED5EED)


def reader(w13: Tensor, w2: Tensor, experts: Tensor, block: int) -> Callable[[], object]:
    words, sink = w2[0].nbytes // 4, experts.new_zeros(1, dtype=torch.int32)
    banks = [bank.flatten().view(torch.uint8)[: bank.nbytes // 4 * 4].view(torch.int32) for bank in (w13, w2)]
    return lambda: _read_experts[ceil_div(words, block), len(experts)](*banks, experts, sink, words, block)
