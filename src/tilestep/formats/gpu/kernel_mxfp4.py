"""The matmul steps for MXFP4. The sums are kept at 2**-32 of their size, so that one multiply unpacks and scales."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import dot_e2m1


@triton.jit
def _dot(acc: tl.tensor, tiles: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    """Add a tile's product. A scale's byte is used as a bf16's exponent, so a scale above 2**33 becomes infinite."""
    exponents = tl.minimum((tiles[1].to(tl.int32) & 255) + (126 - 32), 255)
    return dot_e2m1(acc, tiles[0], (exponents << 7).to(tl.int16), inputs, FORMAT)


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * 2.0**32


STEPS = replace(kernel_nibbles.STEPS, dot=_dot, finish=_finish)
