"""Summing each token's routes: in order and in fp32, with no atomics, so the bits never depend on the batch."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import jobs_of, load_index, take_turn
from tilestep.moe.kernel_cache import discard_rows


@triton.jit
def moe_combine(
    y_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    mask_stride: tl.int64,
    out_stride: tl.int64,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    SORTED: tl.constexpr,
    DISCARD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A route counts if its entry in `experts` is not negative; the rows of y for the others may hold anything.

    If y is SORTED, that entry is the route's row. With no weights, every route has weight 1.
    """
    blocks = (HIDDEN + BLOCK - 1) // BLOCK
    take_turn(CHAINED)
    first_job, end, step = jobs_of(jobs)
    for job in range(first_job, end, step):
        token = tl.cast(job // blocks, tl.int64)
        columns = job % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        total = tl.zeros([BLOCK], tl.float32)
        for slot in tl.static_range(TOP_K):
            route = token * TOP_K + slot
            # Unless y is sorted, no load waits for another, so the kernel takes one trip to memory.
            row = tl.maximum(tl.load(experts_ptr + route), 0).to(tl.int64) if SORTED else route
            y = tl.load(y_ptr + row * HIDDEN + columns, mask=inside, eviction_policy="evict_first").to(tl.float32)
            if weights_ptr is not None:
                y *= tl.load(weights_ptr + token * token_stride + tl.cast(slot, tl.int64) * slot_stride).to(tl.float32)
            total += tl.where(tl.load(experts_ptr + route) >= 0, y, 0.0)
        if shared_ptr is not None:
            active = load_index(mask_ptr, token, mask_stride, mask_stride >= 0, 1) != 0
            total += tl.where(active, tl.load(shared_ptr + token * HIDDEN + columns, mask=inside).to(tl.float32), 0.0)
        tl.store(out_ptr + token * out_stride + columns, total, mask=inside)
        if DISCARD:
            slots = tl.arange(0, SLOTS_BLOCK)
            discard_rows(y_ptr + (token * TOP_K + slots) * HIDDEN, slots < TOP_K, job % blocks * BLOCK, HIDDEN, BLOCK)
