"""Turning the tensors that vLLM has loaded into ours, one expert at a time and in the same memory.

Each result takes the place of the parameter that it came from. vLLM then offloads it, moves it between ranks and
refills it after a reload as it does its own repacked weights, at the addresses that its graphs have captured.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tilestep.formats.base import Matrix
from tilestep.formats.nibbles import pack, split_nibbles

# From one expert's tensor as vLLM holds it, to a part of one of our formats. The matrix has N outputs and K inputs.
Convert = Callable[[Tensor, Matrix], Tensor]


@torch.no_grad()
def repacked(loaded: Tensor, matrix: Matrix, convert: Convert) -> Tensor:
    """A contiguous stack of the converted experts. If it has the size of `loaded`, it overwrites that."""
    stack = loaded
    for index, expert in enumerate(loaded):
        part = convert(expert, matrix).clone()  # A conversion may be a view of the memory that is written next.
        if index == 0:
            shape = (len(loaded), *part.shape)
            if part.nbytes == expert.nbytes and loaded.is_contiguous():
                stack = loaded.flatten().view(part.dtype).view(shape)
            else:
                stack = part.new_empty(shape)
        stack[index] = part
    return stack


def scale_for_each_row(scales: Tensor, matrix: Matrix) -> Tensor:
    """From one number for each projection. With N = 4, gate's 0.5 and up's 2 become [0.5, 0.5, 2, 2]."""
    return scales.flatten().repeat_interleave(matrix.n // scales.numel())


def divisor_for_each_row(divisors: Tensor, matrix: Matrix) -> Tensor:
    """compressed-tensors divides by its global scale, and our format multiplies."""
    return scale_for_each_row(divisors, matrix).reciprocal()


def transposed(grid: Tensor, matrix: Matrix) -> Tensor:
    return grid.t()


def row_major_codes(codes: Tensor, matrix: Matrix) -> Tensor:
    """From [N, K / 8] words or [N, K / 2] bytes, with the inputs in order from the low end."""
    return pack(split_nibbles(codes))


def gptq_codes(words: Tensor, matrix: Matrix) -> Tensor:
    """From [K / 8, N]."""
    return pack(split_nibbles(words.t()))


def awq_codes(words: Tensor, matrix: Matrix) -> Tensor:
    """From [K, N / 8]."""
    return pack(awq_nibbles(words, matrix))


def awq_nibbles(words: Tensor, matrix: Matrix) -> Tensor:
    """[N, rows], from [rows, N / 8] words that each hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return split_nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).t()


def column_major_zeros(zeros: Tensor, matrix: Matrix) -> Tensor:
    """From [N / 8, groups] words or [N / 2, groups] bytes."""
    return split_nibbles(zeros.t()).t()


def gptq_zeros(zeros: Tensor, matrix: Matrix) -> Tensor:
    """From the [N / 2, groups] bytes that moe_wna16 makes of GPTQ's words.

    GPTQ stores each word less 0x11111111, so a zero point of 0 borrows from the next. vLLM has added 0x11 to each byte,
    which drops the carries between them. We take that back, and add to the whole word.
    """
    words = (zeros.t().contiguous() - 0x11).view(torch.int32)
    return split_nibbles(words + 0x11111111).t()
