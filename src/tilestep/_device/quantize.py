"""Symmetric quantisation to int8 or to e4m3."""

import triton
import triton.language as tl

from tilestep._device.e4m3 import narrow

# Adding 1.5 * 2**23 rounds half to even, on every back end.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def peak_bits(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the bits of the largest magnitudes. As bits a NaN is the largest, where a float maximum would drop it."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)


@triton.jit
def encode(values: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The codes of values x factors. A peak of zero, infinity or NaN gives zeros."""
    usable = (factors > 0) & (factors < float("inf"))
    if tl.int8 == DTYPE:  # The rounded integer is the low byte of the sum.
        codes = tl.where(usable, (values * factors + _ROUNDER).to(tl.int32, bitcast=True), 0).to(tl.int8)
    else:
        codes = narrow(tl.where(usable, values * factors, 0.0), DTYPE)
    return codes


@triton.jit
def quantize_last_axis(values: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The codes of fp32 values, and a scale for each run along their last axis."""
    axis: tl.constexpr = len(values.shape) - 1
    peaks = peak_bits(values, axis).to(tl.float32, bitcast=True)
    limits = tl.full(peaks.shape, 127.0 if tl.int8 == DTYPE else 448.0, tl.float32)
    return encode(values, tl.expand_dims(tl.div_rn(limits, peaks), axis), DTYPE), tl.div_rn(peaks, limits)


@triton.jit
def store_quantized(
    values: tl.tensor,
    first: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scale_stride: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store `values`, [1, n] in fp32, as whole groups of a row from column `first` on. The pointers are the row's."""
    width: tl.constexpr = values.shape[1]
    size: tl.constexpr = min(GROUP_SIZE, width) if GROUP_SIZE > 0 else width
    codes, scales = quantize_last_axis(tl.reshape(values, [width // size, size]), codes_ptr.dtype.element_ty)
    columns, groups = first + tl.arange(0, width)[None, :], first // size + tl.arange(0, width // size)
    tl.store(codes_ptr + columns, tl.reshape(codes, values.shape), columns < COLUMNS)
    tl.store(scales_ptr + groups * scale_stride, scales, groups < (COLUMNS + size - 1) // size)
