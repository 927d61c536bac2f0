"""The combine sums each token's routes in order and in fp32, with no atomics, so the bits never depend on the batch."""

import triton
import triton.language as tl

from tilestep._device.cache import discard_rows
from tilestep._device.indexing import grid_stride_range, load_index
from tilestep._device.pdl import pdl_wait_then_release


@triton.jit
def sum_routes(
    y_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    shared_weight_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    mask_stride: tl.int64,
    out_stride: tl.int64,
    shared_weight_stride: tl.int64,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    SORTED: tl.constexpr,
    token: tl.tensor,
    columns: tl.tensor,
) -> None:
    """Store out[token, columns]. `token` is an int64, or a column of them beside a row of `columns`."""
    mask = columns < HIDDEN
    acc = tl.zeros(columns.shape, tl.float32)
    for slot in tl.static_range(TOP_K):
        route = token * TOP_K + slot
        # Unless y is sorted, no load waits for another, so the kernel takes one trip to memory.
        row = tl.maximum(tl.load(route_experts_ptr + route), 0).to(tl.int64) if SORTED else route
        y = tl.load(y_ptr + row * HIDDEN + columns, mask=mask, eviction_policy="evict_first").to(tl.float32)
        if topk_weights_ptr is not None:
            y *= tl.load(topk_weights_ptr + token * token_stride + tl.cast(slot, tl.int64) * slot_stride).to(tl.float32)
        acc += tl.where(tl.load(route_experts_ptr + route) >= 0, y, 0.0)
    if shared_ptr is not None:
        active = load_index(mask_ptr, token, mask_stride, mask_stride >= 0, 1) != 0
        shared = tl.load(shared_ptr + token * HIDDEN + columns, mask=mask).to(tl.float32)
        if shared_weight_ptr is not None:
            shared *= tl.load(shared_weight_ptr + token * shared_weight_stride).to(tl.float32)
        acc += tl.where(active, shared, 0.0)
    tl.store(out_ptr + token * out_stride + columns, acc, mask=mask)


@triton.jit
def moe_combine(
    y_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    shared_weight_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    mask_stride: tl.int64,
    out_stride: tl.int64,
    shared_weight_stride: tl.int64,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    SORTED: tl.constexpr,
    DISCARD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job sums BLOCK columns of one token's routes, and adds the shared expert's row.

    With HIDDEN = 2048, BLOCK = 1024 and TOP_K = 8, job 3 is columns 1024-2047 of token 1, from rows 8-15 of y.

    A route counts if its entry in `route_experts` is not negative, and the other routes' rows may hold anything. If y
    is SORTED, that entry is the route's row. With no `topk_weights`, every route has weight 1.
    """
    blocks = (HIDDEN + BLOCK - 1) // BLOCK
    pdl_wait_then_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        token = tl.cast(job // blocks, tl.int64)
        columns = job % blocks * BLOCK + tl.arange(0, BLOCK)
        sum_routes(
            y_ptr, shared_ptr, shared_weight_ptr, route_experts_ptr, topk_weights_ptr, mask_ptr, out_ptr, token_stride,
            slot_stride, mask_stride, out_stride, shared_weight_stride, HIDDEN, TOP_K, SORTED, token, columns,
        )  # fmt: skip
        if DISCARD:
            slots = tl.arange(0, SLOTS_BLOCK)
            discard_rows(y_ptr + (token * TOP_K + slots) * HIDDEN, slots < TOP_K, job % blocks * BLOCK, HIDDEN, BLOCK)
