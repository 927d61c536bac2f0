"""These kernels sort routes by expert on Ascend, with no atomics and no scattered element.

The tokens are cut into parts. One kernel counts each part's routes to each expert. From those counts the other knows
where a part's routes go, and copies their inputs there, so that an expert's inputs are adjacent rows.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import gather_int32, grid_stride_range


@triton.jit
def _below(ids: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the ids as int32, with -1 for whatever is not from 0 to `limit`."""
    return tl.where((ids >= 0) & (ids < limit), ids, -1).to(tl.int32)


@triton.jit
def _look_up(
    map_ptr: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    ids: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """Return the local experts of int32 `ids`, from one window of the map after another."""
    lanes, found = tl.arange(0, WINDOW), tl.full(ids.shape, -1, tl.int32)
    for first in range(0, size, WINDOW):
        ptrs = map_ptr + tl.cast(first, tl.int64) * stride + lanes.to(tl.int64) * stride
        window = _below(tl.load(ptrs, mask=lanes < size - first, other=-1), NUM_EXPERTS)
        near = gather_int32(window, tl.minimum(tl.maximum(ids - first, 0), WINDOW - 1))
        found = tl.where(ids >= first, near, found)
    return found


@triton.jit
def ascend_moe_count(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    part_counts_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    part_tokens: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int32,
    mask_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """A job counts one part's routes to one block of experts.

    With parts of two tokens, top-1 and ids [1, 0, 1, 1], part 0 counts [1, 1] and part 1 counts [0, 2].

    `route_experts` gets each route's local expert or -1, as [top_k, tokens]. A negative `mask_stride` means that there
    is no mask.
    """
    blocks = (NUM_EXPERTS + EXPERTS_BLOCK - 1) // EXPERTS_BLOCK
    lanes, block_experts = tl.arange(0, BLOCK_T), tl.arange(0, EXPERTS_BLOCK)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        part, first_expert = job // blocks, job % blocks * EXPERTS_BLOCK
        last = tl.minimum((part + 1) * part_tokens, num_tokens)
        counts = tl.zeros([EXPERTS_BLOCK], tl.int32)
        for first in range(part * part_tokens, last, BLOCK_T):
            places = tl.cast(first, tl.int64) + lanes.to(tl.int64)
            masked = tl.where(mask_stride >= 0, last - first, 0)
            active = tl.load(mask_ptr + places * mask_stride, mask=lanes < masked, other=1) != 0
            for slot in range(TOP_K):
                ptrs = ids_ptr + tl.cast(slot, tl.int64) * slot_stride + places * token_stride
                ids = tl.load(ptrs, mask=lanes < last - first, other=-1)
                if map_ptr is None:
                    experts = _below(ids, NUM_EXPERTS)
                else:
                    experts = _look_up(map_ptr, map_stride, map_size, _below(ids, map_size), NUM_EXPERTS, EXPERTS_BLOCK)
                experts = tl.where(active, experts, -1)
                if first_expert == 0:
                    tl.store(route_experts_ptr + slot * num_tokens + first + lanes, experts, mask=lanes < last - first)
                counts += tl.sum(((experts - first_expert)[:, None] == block_experts[None, :]).to(tl.int32), 0)
        tl.store(part_counts_ptr + job * EXPERTS_BLOCK + block_experts, counts)


@triton.jit
def _copy_row(source_ptr: tl.tensor, target_ptr: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    lanes = tl.arange(0, BLOCK)
    for first in range(0, COLUMNS, BLOCK):
        inside = lanes < COLUMNS - first
        tl.store(target_ptr + first + lanes, tl.load(source_ptr + first + lanes, mask=inside), mask=inside)


@triton.jit
def ascend_moe_sort(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    part_counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    route_rows_ptr: tl.tensor,
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    part_tokens: tl.int32,
    input_stride: tl.int64,
    counts_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M_BITS: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
) -> None:
    """A job copies the inputs of one part's routes to their sorted rows.

    With parts of two tokens, top-1 and ids [1, 0, 1, 1], expert 0 has row 0 and expert 1 has rows 1-3. So `route_rows`,
    which is [tokens, top_k] with -1 for no expert, becomes [1, 0, 2, 3].

    The first job also notes where each expert's rows, and its tiles of 2**BLOCK_M_BITS rows, end.
    """
    blocks = (NUM_EXPERTS + EXPERTS_BLOCK - 1) // EXPERTS_BLOCK
    block_experts = tl.arange(0, EXPERTS_BLOCK)
    first_job, end, step = grid_stride_range(jobs)
    for part in range(first_job, end, step):
        rows_before, tiles_before = part * 0, part * 0
        for block in range(blocks):
            counts, earlier = tl.zeros([EXPERTS_BLOCK], tl.int32), tl.zeros([EXPERTS_BLOCK], tl.int32)
            for other in range(jobs):
                theirs = tl.load(part_counts_ptr + (other * blocks + block) * EXPERTS_BLOCK + block_experts)
                counts += theirs
                earlier += theirs * tl.where(other < part, 1, 0)
            first_expert, tiles = block * EXPERTS_BLOCK, (counts + (1 << BLOCK_M_BITS) - 1) >> BLOCK_M_BITS
            row_ends = rows_before + tl.cumsum(counts, 0)
            if part == 0:
                tl.store(row_ends_ptr + first_expert + block_experts, row_ends)
                tl.store(tile_ends_ptr + first_expert + block_experts, tiles_before + tl.cumsum(tiles, 0))
                if counts_stride >= 0:
                    ptrs = counts_ptr + first_expert * counts_stride + block_experts.to(tl.int64) * counts_stride
                    tl.store(ptrs, counts, mask=block_experts < NUM_EXPERTS - first_expert)
            rows_before += tl.sum(counts)
            tiles_before += tl.sum(tiles)

            # As ints, the compiler would take this for a vector of addresses. A part has fewer than 2**24 routes.
            taken = tl.zeros([EXPERTS_BLOCK], tl.float32)
            free = row_ends - counts + earlier
            for route in range(part * part_tokens * TOP_K, tl.minimum((part + 1) * part_tokens, num_tokens) * TOP_K):
                token = route // TOP_K
                expert = tl.load(route_experts_ptr + route % TOP_K * num_tokens + token)
                if (expert >= first_expert) & (expert < first_expert + EXPERTS_BLOCK):
                    chosen = (block_experts == expert - first_expert).to(tl.int32)
                    place = tl.sum(chosen * (free + taken.to(tl.int32)))
                    taken += chosen.to(tl.float32)
                    source = input_ptr + tl.cast(token, tl.int64) * input_stride
                    _copy_row(source, out_ptr + place.to(tl.int64) * HIDDEN, HIDDEN, HIDDEN_BLOCK)
                    if input_scales_ptr is not None:
                        tl.store(out_scales_ptr + place, tl.load(input_scales_ptr + token))
                    tl.store(route_rows_ptr + route, place)
                elif expert < 0:
                    tl.store(route_rows_ptr + route, -1)
