"""Kernel steps that every family uses."""

import triton
import triton.language as tl
from triton.backends import backends

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # Triton for Ascend, where no launch is chained.
    gdc_launch_dependents = gdc_wait = None

# Ascend's compiler makes a masked scalar load whatever its mask says, and selects afterwards.
_DROPS_SCALAR_MASKS = tl.constexpr("ascend" in backends)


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
def jobs_of(jobs: tl.tensor) -> tuple[tl.tensor, ...]:
    """The range of this program's jobs. With None, the grid has a program for each job, and the loop compiles away."""
    first = tl.program_id(0)
    if jobs is None:
        end, step = first + 1, tl.full([], 1, tl.int32)
    else:
        end, step = jobs, tl.num_programs(0)
    return first, end, step


@triton.jit
def divide(values: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, ...]:
    """Quotients and remainders of values that are not negative.

    Ascend divides int32 vectors in fp32. The first estimate may be off by hundreds, and the second by one.
    """
    quotients = values // divisor
    if values.dtype == tl.int32:
        quotients += (values - quotients * divisor) // divisor
        rest = values - quotients * divisor
        quotients += (rest >> 31) - ((divisor - 1 - rest) >> 31)
    return quotients, values - quotients * divisor


@triton.jit
def gather_int32(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Ascend gathers only floats. A bitcast keeps every bit, where a conversion would round above 2**24."""
    return tl.gather(values.to(tl.float32, bitcast=True), places, 0).to(tl.int32, bitcast=True)


@triton.jit
def load_index(ptr: tl.tensor, position: tl.tensor, stride: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Entries of an int32 or int64 tensor, as int64: narrowing a wrong value could make it a valid one."""
    ptrs = ptr + position.to(tl.int64) * stride
    if _DROPS_SCALAR_MASKS and len(ptrs.shape) == 0:
        values = tl.cast(other, tl.int64)
        if mask:
            values = tl.load(ptrs).to(tl.int64)
    else:
        values = tl.load(ptrs, mask=mask, other=other).to(tl.int64)
    return values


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
