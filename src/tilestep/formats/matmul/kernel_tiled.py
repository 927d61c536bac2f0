"""A tile of weight rows times a tile of inputs, on the matrix units."""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait


@triton.jit
def _step(
    acc: tl.tensor,
    tile: tl.tensor,
    input_ptrs: tl.tensor,
    group_scale_ptrs: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    INPUT_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add the product of a tile of weights and the inputs from k on."""
    mask = live[None, :]
    if K % BLOCK_K != 0:
        mask &= tl.arange(0, BLOCK_K)[:, None] < K - k
    inputs = tl.load(input_ptrs, mask=mask, other=0.0)
    scales = tl.load(group_scale_ptrs + k // INPUT_GROUP_SIZE, mask=live, other=0.0) if INPUT_GROUP_SIZE else None
    return FORMAT.dot(acc, tile, inputs, scales, FORMAT)


@triton.jit
def multiply_tile(
    row_starts: "tl.tuple",
    input_ptrs: tl.tensor,
    group_scale_ptrs: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    INPUT_GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_STEPS: tl.constexpr,
    LOOP_STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The sums, [rows, tokens] in fp32, from the addresses of the weights' rows and of the tokens' inputs.

    With PREFETCH_STEPS > 0, that many steps of weights are loaded first, and only then does it wait for the inputs.
    """
    cursor = FORMAT.start(row_starts, K, BLOCK_K, FORMAT)
    input_ptrs = input_ptrs[None, :] + tl.arange(0, BLOCK_K)[:, None]
    dtype: tl.constexpr = tl.int32 if input_ptrs.dtype.element_ty == tl.int8 else tl.float32
    acc = tl.zeros([row_starts[0].shape[0], input_ptrs.shape[1]], dtype)
    prefetched: tl.tuple = ()
    for i in tl.static_range(PREFETCH_STEPS):
        prefetched += (FORMAT.load(cursor, i * BLOCK_K, K, BLOCK_K, "evict_first", FORMAT),)
        cursor = FORMAT.advance(cursor, i * BLOCK_K, K, BLOCK_K, FORMAT)
    pdl_wait(PREFETCH_STEPS > 0)
    for i in tl.static_range(PREFETCH_STEPS):
        acc = _step(
            acc, prefetched[i], input_ptrs, group_scale_ptrs, live, i * BLOCK_K, FORMAT, K, INPUT_GROUP_SIZE, BLOCK_K
        )
        input_ptrs += BLOCK_K
    for k in tl.range(PREFETCH_STEPS * BLOCK_K, K, BLOCK_K, num_stages=LOOP_STAGES, loop_unroll_factor=UNROLL):
        tile = FORMAT.load(cursor, k, K, BLOCK_K, "", FORMAT)
        acc = _step(acc, tile, input_ptrs, group_scale_ptrs, live, k, FORMAT, K, INPUT_GROUP_SIZE, BLOCK_K)
        cursor = FORMAT.advance(cursor, k, K, BLOCK_K, FORMAT)
        input_ptrs += BLOCK_K
    return acc.to(tl.float32)
