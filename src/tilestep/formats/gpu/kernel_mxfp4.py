"""The matmul steps for MXFP4. The sums are kept at 2**-32 of their size, so that one multiply unpacks and scales."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import unpack_e2m1


@triton.jit
def _widen(tiles: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    """A scale's byte is used as a bf16's exponent, so a scale above 2**33 becomes infinite."""
    exponents = tl.minimum((tiles[1].to(tl.int32) & 255) + (126 - 32), 255)
    return unpack_e2m1(tiles[0], (exponents << 7).to(tl.int16), FORMAT), 1.0


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * 2.0**32


STEPS = replace(kernel_nibbles.STEPS, widen=_widen, finish=_finish)
