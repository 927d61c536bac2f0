"""Sharing out jobs, and loading and dividing indices, in ways that are right on GPUs and on Ascend."""

import triton
import triton.language as tl

from tilestep._runtime.triton_compat import HAS_ASCEND

# Ascend's compiler makes a masked scalar load whatever its mask says, and selects afterwards.
_DROPS_SCALAR_MASKS = tl.constexpr(HAS_ASCEND)


@triton.jit
def grid_stride_range(jobs: tl.tensor) -> tuple[tl.tensor, ...]:
    """The start, end and step of this program's jobs. With 10 jobs on 4 programs, program 1 takes jobs 1, 5 and 9.

    With None, the grid has a program for each job, and the loop compiles away.
    """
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
    """Gather int32 values through a bitcast, since Ascend gathers only floats and a cast rounds above 2**24."""
    return tl.gather(values.to(tl.float32, bitcast=True), places, 0).to(tl.int32, bitcast=True)


@triton.jit
def load_index(
    ptr: tl.tensor,
    position: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    other: tl.tensor,
    EARLY: tl.constexpr = False,
) -> tl.tensor:
    """Entries of an int32 or int64 tensor, as int64: narrowing a wrong value could make it a valid one.

    An EARLY load comes before the kernel's PDL wait, which would refresh the L1 cache, and so bypasses that.
    """
    ptrs = ptr + position.to(tl.int64) * stride
    if _DROPS_SCALAR_MASKS and len(ptrs.shape) == 0:
        values = tl.cast(other, tl.int64)
        if mask:
            values = tl.load(ptrs).to(tl.int64)
    else:
        values = tl.load(ptrs, mask=mask, other=other, cache_modifier=".cg" if EARLY else "").to(tl.int64)
    return values
