"""Elementwise functions."""

import triton
import triton.language as tl

from tilestep._device.e4m3 import widen
from tilestep._runtime.triton_compat import is_interpreting

_INTERPRETING = tl.constexpr(is_interpreting())
BF16_OPERAND = tl.constexpr(tl.float32 if is_interpreting() else tl.bfloat16)  # What `dot_operand` makes of bf16.


@triton.jit
def sigmoid(y: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # Triton's exp and division guard against denormals, which makes the kernel compute-bound. Here a flushed
        # term is either added to 1 or stands for a result below 1e-36.
        gate = tl.inline_asm_elementwise(
            "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }",
            "=f,f",
            [y * -1.4426950408889634],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        gate = 1.0 / (1.0 + tl.exp(-y))
    return gate


@triton.jit
def silu(y: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return y * sigmoid(y, PTX)


@triton.jit
def dot_operand(tile: tl.tensor) -> tl.tensor:
    """The tile as `tl.dot` needs it. Triton's interpreter holds bf16 as integers, and would multiply those."""
    if _INTERPRETING and tile.dtype == tl.bfloat16:
        tile = tile.to(tl.float32)
    elif tile.dtype == tl.uint8:
        tile = widen(tile)
    return tile


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 values rounded to the nearest of `dtype`. Triton's interpreter would truncate them to bf16."""
    if _INTERPRETING and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
        values = tl.where(values == values, nearest.to(tl.float32, bitcast=True), values)
    return values.to(dtype)


@triton.jit
def bits_to_bf16(bits: tl.tensor) -> tl.tensor:
    """int16 bits as bf16 values, which the interpreter gets in fp32."""
    if _INTERPRETING:
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def to_bf16(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Codes that bf16 holds exactly, for `tl.dot`. Triton's own way from e4m3 has a slow instruction for each value."""
    if PTX and codes.dtype == tl.float8e4nv:
        values = tl.inline_asm_elementwise(
            """{ .reg .b16 a, b, c, d; .reg .b32 p, q, w, x, y, z;
            mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 p, a; cvt.rn.f16x2.e4m3x2 q, b;
            mov.b32 {a, b}, p; mov.b32 {c, d}, q;
            cvt.f32.f16 w, a; cvt.f32.f16 x, b; cvt.f32.f16 y, c; cvt.f32.f16 z, d;
            prmt.b32 $0, w, x, 0x7632; prmt.b32 $1, y, z, 0x7632; }""",
            "=r,=r,r", [codes], tl.bfloat16, True, 4,
        )  # fmt: skip
    elif codes.dtype == tl.bfloat16:
        values = dot_operand(codes)
    else:
        values = dot_operand(narrow(dot_operand(codes).to(tl.float32), tl.bfloat16))
    return values
