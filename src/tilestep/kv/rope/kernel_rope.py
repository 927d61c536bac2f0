"""The kernel of `qk_norm_rope`. `launcher.py` describes the tuples."""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait


@triton.jit
def _table_rows(rope: "tl.tuple", axis: tl.constexpr, tokens: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    pairs = tl.arange(0, rope.PAIRS_BLOCK)[None, :]
    positions = tl.load(rope.positions_ptr + axis * rope.axis_stride + tokens * rope.token_stride, live, 0).to(tl.int64)
    ptrs = rope.table_ptr + tl.minimum(tl.maximum(positions, 0), rope.last_row) * rope.ROW_STRIDE
    cos = tl.load(ptrs + pairs * rope.COLUMN_STRIDE, pairs < rope.PAIRS, 0.0)
    sin = tl.load(ptrs + (pairs + rope.PAIRS) * rope.COLUMN_STRIDE, pairs < rope.PAIRS, 0.0)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def _angles(rope: "tl.tuple", tokens: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """With sections of 2, 2 and 1 pairs, the five pairs follow time, height, width, time and height."""
    pairs = tl.arange(0, rope.PAIRS_BLOCK)[None, :]
    cos, sin = _table_rows(rope, 0, tokens, live)
    if rope.HEIGHT_PAIRS + rope.WIDTH_PAIRS > 0:
        for axis in tl.static_range(1, 3):
            own_cos, own_sin = _table_rows(rope, axis, tokens, live)
            follows = (pairs % 3 == axis) & (pairs < 3 * (rope.HEIGHT_PAIRS if axis == 1 else rope.WIDTH_PAIRS))
            cos, sin = tl.where(follows, own_cos, cos), tl.where(follows, own_sin, sin)
    return cos, sin


@triton.jit
def _load_piece(norm: "tl.tuple", ptrs: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """Some columns of a head, and their factors in its norm."""
    factors = tl.load(norm.weight_ptr + columns * norm.STRIDE, inside, 0.0).to(tl.float32)
    return tl.load(ptrs + columns, inside, 0.0).to(tl.float32), factors + 1.0 if norm.GEMMA else factors


@triton.jit
def _turn_and_copy(
    norm: "tl.tuple",
    angles: "tl.tuple",
    sources: "tl.tuple",
    targets: "tl.tuple",
    stored: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    """Normalise and turn the head at the first of `sources`, and copy the one at the second as it is."""
    dtype: tl.constexpr = targets[0].dtype.element_ty
    cos, sin, columns = angles[0], angles[1], tl.arange(0, norm.BLOCK)[None, :]
    pairs, inside = tl.arange(0, cos.shape[1])[None, :], columns < norm.SIZE
    whole, factors = _load_piece(norm, sources[0], columns, inside)
    low, low_factors = _load_piece(norm, sources[0], pairs, pairs < PAIRS)
    high, high_factors = _load_piece(norm, sources[0], pairs + PAIRS, pairs < PAIRS)
    copied = tl.load(sources[1] + columns, inside)
    scale = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) * (1.0 / norm.SIZE) + norm.EPS)
    low = narrow(low * scale * low_factors, dtype).to(tl.float32)
    high = narrow(high * scale * high_factors, dtype).to(tl.float32)
    tl.store(targets[0] + pairs, narrow(low * cos - high * sin, dtype), stored & (pairs < PAIRS))
    tl.store(targets[0] + PAIRS + pairs, narrow(high * cos + low * sin, dtype), stored & (pairs < PAIRS))
    tl.store(targets[0] + columns, narrow(whole * scale * factors, dtype), stored & inside & (columns >= 2 * PAIRS))
    tl.store(targets[1] + columns, copied, stored & inside)


@triton.jit
def rope_heads(
    qkv_ptr: tl.tensor,
    q_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    q_norm: "tl.tuple",
    k_norm: "tl.tuple",
    rope: "tl.tuple",
    cache: "tl.tuple",
    num_tokens: tl.int32,
    qkv_stride: tl.int64,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has HEADS heads of BLOCK_M tokens. It turns each, and copies its gate or, for a key head, its value.

    With 16 query and 2 key heads, and HEADS = 2, program 8 has both key heads of the first tokens. It never triggers
    the next kernel early, since that is an engine's attention.
    """
    groups: tl.constexpr = (Q_HEADS + KV_HEADS + HEADS - 1) // HEADS
    wanted = (tl.program_id(0) // groups).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens, live, first = tl.minimum(wanted, num_tokens - 1), wanted < num_tokens, tl.program_id(0) % groups * HEADS
    pdl_wait(PDL)
    slots = tl.load(cache.slots_ptr + tokens * cache.slots_stride, wanted < cache.num_slots, -1).to(tl.int64)
    cached = (slots >= 0) & (slots < cache.capacity)
    slot_ptrs = (
        cache.ptr + slots // cache.BLOCK_SIZE * cache.BLOCK_STRIDE + slots % cache.BLOCK_SIZE * cache.SLOT_STRIDE
    )
    angles, row_ptrs = _angles(rope, tokens, live), qkv_ptr + tokens * qkv_stride
    for head in range(first, tl.minimum(first + HEADS, Q_HEADS + KV_HEADS)):
        if head < Q_HEADS:
            query_ptrs, row = row_ptrs + 2 * head * SIZE, (tokens * Q_HEADS + head) * SIZE
            _turn_and_copy(
                q_norm, angles, (query_ptrs, query_ptrs + SIZE), (q_ptr + row, gate_ptr + row), live, rope.PAIRS
            )
        else:
            key_ptrs = row_ptrs + (Q_HEADS + head) * SIZE
            ptrs = slot_ptrs + tl.cast(head - Q_HEADS, tl.int64) * cache.HEAD_STRIDE
            _turn_and_copy(
                k_norm, angles, (key_ptrs, key_ptrs + KV_HEADS * SIZE), (ptrs, ptrs + SIZE), cached, rope.PAIRS
            )
