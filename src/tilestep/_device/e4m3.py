"""e4m3 values. A target with no instructions for them, and the interpreter, see their tensors as uint8."""

import triton
import triton.language as tl


@triton.jit
def widen(codes: tl.tensor) -> tl.tensor:
    """The same values in fp16. An e4m3's bits, moved into an fp16, are 1/256 of it."""
    if codes.dtype == tl.uint8:
        bits = (codes.to(tl.int32) & 0x80) << 8 | (codes.to(tl.int32) & 0x7F) << 7
        bits |= bits + 0x80 & 0x4000  # Only a NaN carries into the exponent's top bit, and so stays one.
        values = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    else:
        values = codes.to(tl.float16)
    return values


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The nearest e4m3 to each fp32 of at most 448, with a tie to the even one."""
    if tl.uint8 == DTYPE:
        size = tl.abs(values)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        # Below 2**-6 the step is 2**-9, which is also that of an fp32 near 2**14.
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
        codes = (tl.where(size < 2.0**-6, subnormal, normal) | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
    else:
        codes = values.to(DTYPE)
    return codes
