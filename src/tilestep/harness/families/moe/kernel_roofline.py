"""The MoE's limit on a GPU: a kernel that only reads the weights of the experts that a batch touches."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilestep._core.intmath import ceil_div


@triton.jit
def _read_bank(
    ptr: tl.tensor, expert: tl.tensor, lanes: tl.tensor, WORDS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    mixed = tl.zeros_like(lanes)
    for first in tl.static_range(0, WORDS, SPAN):
        mixed ^= tl.load(ptr + expert * WORDS + first + lanes, mask=first + lanes < WORDS, other=0)
    return mixed


@triton.jit
def _read_experts(
    banks: "tl.tuple",
    experts_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    WORDS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An expert has WORDS[i] words of bank i, and its programs together read SPAN words at a time.

    With WORDS = (4096, 2048, 8), SPAN = 2048 and BLOCK = 1024, program (1, 0) reads the first listed expert's words
    1024-2047 and 3072-4095 of w13, words 1024-2047 of w2, and none of the scales.
    """
    expert = tl.load(experts_ptr + tl.program_id(1)).to(tl.int64)
    lanes, mixed = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for bank in tl.static_range(len(WORDS)):
        mixed ^= _read_bank(banks[bank], expert, lanes, WORDS[bank], SPAN)
    # Almost never true, but it keeps the loads.
    tl.store(sink_ptr + lanes * 0, mixed, mask=mixed == 0x5EED5EED)


def reader(stacks: Sequence[Tensor], experts: Tensor, block: int) -> Callable[[], object]:
    """Return a call that only reads these `experts` of `stacks`, which are a layer's tensors with w2 second."""
    words, sink = tuple(stack[0].nbytes // 4 for stack in stacks), experts.new_zeros(1, dtype=torch.int32)
    banks = tuple(stack.flatten().view(torch.uint8)[: stack.nbytes // 4 * 4].view(torch.int32) for stack in stacks)
    programs = ceil_div(words[1], block)

    def read() -> Tensor:
        _read_experts[programs, len(experts)](banks, experts, sink, words, programs * block, block)
        return sink

    return read
