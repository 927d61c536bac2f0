"""Sorting routes by expert on Ascend, with no atomics and no scattered element.

The tokens are cut into parts. One kernel counts each part's routes to each expert. From those counts the other knows
where a part's routes go, and copies their inputs there, so that an expert's inputs are adjacent rows.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import gather_int32, jobs_of


@triton.jit
def _below(ids: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """As int32, with -1 for whatever is not from 0 to `limit`."""
    return tl.where((ids >= 0) & (ids < limit), ids, -1).to(tl.int32)


@triton.jit
def _look_up(
    map_ptr: tl.tensor, stride: tl.tensor, size: tl.tensor, ids: tl.tensor, EXPERTS: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """The local experts of int32 `ids`, from one window of the map after another."""
    lanes, found = tl.arange(0, WINDOW), tl.full(ids.shape, -1, tl.int32)
    for first in range(0, size, WINDOW):
        ptrs = map_ptr + tl.cast(first, tl.int64) * stride + lanes.to(tl.int64) * stride
        window = _below(tl.load(ptrs, mask=lanes < size - first, other=-1), EXPERTS)
        near = gather_int32(window, tl.minimum(tl.maximum(ids - first, 0), WINDOW - 1))
        found = tl.where(ids >= first, near, found)
    return found


@triton.jit
def ascend_moe_count(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    loads_ptr: tl.tensor,
    jobs: tl.int32,
    tokens: tl.int32,
    part_tokens: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int32,
    mask_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A job is one part and one block of experts. `experts` gets each route's local expert or -1, as [top_k, tokens].

    A negative `mask_stride` means that there is no mask.
    """
    blocks = (EXPERTS + EXPERTS_BLOCK - 1) // EXPERTS_BLOCK
    lanes, everyone = tl.arange(0, TOKENS), tl.arange(0, EXPERTS_BLOCK)
    first_job, end, step = jobs_of(jobs)
    for job in range(first_job, end, step):
        part, first_expert = job // blocks, job % blocks * EXPERTS_BLOCK
        last = tl.minimum((part + 1) * part_tokens, tokens)
        loads = tl.zeros([EXPERTS_BLOCK], tl.int32)
        for first in range(part * part_tokens, last, TOKENS):
            places = tl.cast(first, tl.int64) + lanes.to(tl.int64)
            masked = tl.where(mask_stride >= 0, last - first, 0)
            active = tl.load(mask_ptr + places * mask_stride, mask=lanes < masked, other=1) != 0
            for slot in range(TOP_K):
                ptrs = ids_ptr + tl.cast(slot, tl.int64) * slot_stride + places * token_stride
                ids = tl.load(ptrs, mask=lanes < last - first, other=-1)
                if map_ptr is None:
                    experts = _below(ids, EXPERTS)
                else:
                    experts = _look_up(map_ptr, map_stride, map_size, _below(ids, map_size), EXPERTS, EXPERTS_BLOCK)
                experts = tl.where(active, experts, -1)
                if first_expert == 0:
                    tl.store(experts_ptr + slot * tokens + first + lanes, experts, mask=lanes < last - first)
                loads += tl.sum(((experts - first_expert)[:, None] == everyone[None, :]).to(tl.int32), 0)
        tl.store(loads_ptr + job * EXPERTS_BLOCK + everyone, loads)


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
    experts_ptr: tl.tensor,
    loads_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    places_ptr: tl.tensor,
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    jobs: tl.int32,
    tokens: tl.int32,
    part_tokens: tl.int32,
    input_stride: tl.int64,
    counts_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_BITS: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
) -> None:
    """A job is one part. `places` gets each route's sorted row or -1, as [tokens, top_k].

    The first job also notes where each expert's rows, and its tiles of 2**TILE_BITS rows, end.
    """
    blocks = (EXPERTS + EXPERTS_BLOCK - 1) // EXPERTS_BLOCK
    everyone = tl.arange(0, EXPERTS_BLOCK)
    first_job, end, step = jobs_of(jobs)
    for part in range(first_job, end, step):
        rows_before, tiles_before = part * 0, part * 0
        for block in range(blocks):
            loads, earlier = tl.zeros([EXPERTS_BLOCK], tl.int32), tl.zeros([EXPERTS_BLOCK], tl.int32)
            for other in range(jobs):
                theirs = tl.load(loads_ptr + (other * blocks + block) * EXPERTS_BLOCK + everyone)
                loads += theirs
                earlier += theirs * tl.where(other < part, 1, 0)
            first_expert, tiles = block * EXPERTS_BLOCK, (loads + (1 << TILE_BITS) - 1) >> TILE_BITS
            row_ends = rows_before + tl.cumsum(loads, 0)
            if part == 0:
                tl.store(row_ends_ptr + first_expert + everyone, row_ends)
                tl.store(tile_ends_ptr + first_expert + everyone, tiles_before + tl.cumsum(tiles, 0))
                if counts_stride >= 0:
                    ptrs = counts_ptr + first_expert * counts_stride + everyone.to(tl.int64) * counts_stride
                    tl.store(ptrs, loads, mask=everyone < EXPERTS - first_expert)
            rows_before += tl.sum(loads)
            tiles_before += tl.sum(tiles)

            # Floats, or the compiler takes this for a vector of addresses. A part has fewer than 2**24 routes.
            taken = tl.zeros([EXPERTS_BLOCK], tl.float32)
            free = row_ends - loads + earlier
            for route in range(part * part_tokens * TOP_K, tl.minimum((part + 1) * part_tokens, tokens) * TOP_K):
                token = route // TOP_K
                expert = tl.load(experts_ptr + route % TOP_K * tokens + token)
                if (expert >= first_expert) & (expert < first_expert + EXPERTS_BLOCK):
                    chosen = (everyone == expert - first_expert).to(tl.int32)
                    place = tl.sum(chosen * (free + taken.to(tl.int32)))
                    taken += chosen.to(tl.float32)
                    source = input_ptr + tl.cast(token, tl.int64) * input_stride
                    _copy_row(source, out_ptr + place.to(tl.int64) * HIDDEN, HIDDEN, HIDDEN_BLOCK)
                    if input_scales_ptr is not None:
                        tl.store(out_scales_ptr + place, tl.load(input_scales_ptr + token))
                    tl.store(places_ptr + route, place)
                elif expert < 0:
                    tl.store(places_ptr + route, -1)
