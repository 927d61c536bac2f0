"""The matmul steps for int4 weights, which are unpacked and scaled in registers."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.math import BF16_OPERAND, bits_to_bf16, dot_operand
from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import and_or, finished, in_input_order
from tilestep.formats.nibbles import SYMMETRIC_ZERO

_SYMMETRIC_ZERO, _SMALL = tl.constexpr(SYMMETRIC_ZERO), tl.constexpr(2.0**-32)


@triton.jit
def _unpack(tiles: tl.tuple, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The weights. A nibble q in the low bits of 0x4300 is the bf16 128 + q, and in 0x6400 it is the fp16 1024 + q."""
    half: tl.constexpr = dtype == tl.float16
    pairs: tl.tuple = ()
    for j in tl.static_range(4):
        pairs += (and_or(tiles[0] >> 4 * j, 0x000F000F, 0x64006400 if half else 0x43004300, FORMAT.ptx),)
    bits = in_input_order(pairs, tiles[1].shape[1])
    codes = (bits.to(tl.float16, bitcast=True) if half else bits_to_bf16(bits)).to(dtype)
    zeros = tiles[2].to(tl.float32) if len(tiles) > 2 else tl.full([], _SYMMETRIC_ZERO, tl.float32)
    tile = (codes - (zeros + (1024 if half else 128)).to(dtype)) * tiles[1].to(tl.float32).to(dtype)
    return tl.reshape(tile, [tiles[0].shape[0], tiles[0].shape[1] * 8])


@triton.jit
def _dot(acc: tl.tensor, tiles: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    inputs = dot_operand(inputs)
    return finished(tl.dot(_unpack(tiles, inputs.dtype, FORMAT), inputs, acc, input_precision="ieee"), FORMAT)


@triton.jit
def _widen(tiles: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    return _unpack(tiles, BF16_OPERAND, FORMAT), 1.0


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    """Words that hold each fp32 value as two bf16."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [values], tl.int32, True, 1)


@triton.jit
def _widen_symmetric(tiles: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    """The weights at 2**-32 of their size, with one mask and one fma for a pair. Scales must be below 2**27.

    Where it lies, a nibble q in bits 0-3 is the bf16 q x 2**-133, and one in bits 4-7 is q x 2**-129. Only a zero point
    that is a power of two can be subtracted inside the fma, since its product with the scale is exact.
    """
    rows: tl.constexpr = tiles[0].shape[0]
    groups: tl.constexpr = tiles[1].shape[1]
    words, scales = tl.reshape(tiles[0], [rows, groups, tiles[0].shape[1] // groups]), tiles[1].to(tl.float32)
    factors = _twice(scales * 2.0 ** (133 - 32)), _twice(scales * 2.0 ** (129 - 32))
    offsets = _twice(scales * (-_SYMMETRIC_ZERO * _SMALL))
    pairs: tl.tuple = ()
    for j in tl.static_range(4):
        operands = [words >> j // 2 * 8 & 0x000F000F << j % 2 * 4, factors[j % 2], offsets]
        pair = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
        pairs += (tl.reshape(pair, tiles[0].shape),)
    return tl.reshape(bits_to_bf16(in_input_order(pairs, groups)), [rows, tiles[0].shape[1] * 8]), 1.0


@triton.jit
def _restore_size(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * (1 / _SMALL)


STEPS = replace(kernel_nibbles.STEPS, dot=_dot, widen=_widen)
SYMMETRIC_BF16_STEPS = replace(kernel_nibbles.STEPS, widen=_widen_symmetric, finish=_restore_size)
