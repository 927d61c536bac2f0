"""The matmul steps for int4 weights, which are unpacked and scaled in registers."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.math import bits_to_bf16, dot_operand
from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import and_or, finished, in_input_order
from tilestep.formats.int4 import SYMMETRIC_ZERO

_SYMMETRIC_ZERO = tl.constexpr(SYMMETRIC_ZERO)


@triton.jit
def _dot(acc: tl.tensor, tiles: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    """A nibble q in the low bits of 0x4300 is the bf16 128 + q, and in those of 0x6400 it is the fp16 1024 + q."""
    half: tl.constexpr = inputs.dtype == tl.float16
    pairs: tl.tuple = ()
    for j in tl.static_range(4):
        pairs += (and_or(tiles[0] >> 4 * j, 0x000F000F, 0x64006400 if half else 0x43004300, FORMAT.ptx),)
    bits, inputs = in_input_order(pairs, tiles[1].shape[1]), dot_operand(inputs)
    codes = (bits.to(tl.float16, bitcast=True) if half else bits_to_bf16(bits)).to(inputs.dtype)
    zeros = tiles[2].to(tl.float32) if len(tiles) > 2 else tl.full([], _SYMMETRIC_ZERO, tl.float32)
    tile = (codes - (zeros + (1024 if half else 128)).to(inputs.dtype)) * tiles[1].to(tl.float32).to(inputs.dtype)
    tile = tl.reshape(tile, [acc.shape[0], inputs.shape[0]])
    return finished(tl.dot(tile, inputs, acc, input_precision="ieee"), FORMAT)


STEPS = replace(kernel_nibbles.STEPS, dot=_dot)
