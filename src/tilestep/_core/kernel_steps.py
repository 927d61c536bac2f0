"""Kernel steps that every family uses."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    """Block until the kernel before this one has finished and its writes are visible."""
    if CHAINED:
        gdc_wait()


@triton.jit
def release_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, as far as its own wait."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """Wait, then release. In this order the next kernel may read, before its wait, whatever we may."""
    wait_for_previous(CHAINED)
    release_next(CHAINED)


@triton.jit
def load_index(ptr: tl.tensor, position: tl.tensor, stride: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Entries of an int32 or int64 tensor, as int64: narrowing a wrong value could make it a valid one."""
    return tl.load(ptr + position.to(tl.int64) * stride, mask=mask, other=other).to(tl.int64)


@triton.jit
def silu(y: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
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
    return y * gate
