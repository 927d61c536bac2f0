"""The two kernels of `decode_attention`. `launcher.py` describes the tuples.

A tile is up to BLOCK_N neighbouring keys of one block. All sequences' tiles lie in one row, of which each of a key
head's programs takes an equal run. With sequences of 5 and 4 tiles and three programs, program 1 has tiles 3 and 4 of
the first sequence, and tile 0 of the second. Program p stores its result for sequence s as part p + s.
"""

import triton
import triton.language as tl

from tilestep._device.math import dot_operand, narrow
from tilestep._device.pdl import pdl_wait_then_release

_LOWEST = tl.constexpr(-1e30)  # It stands for the largest of no scores. With -inf, a difference would be NaN.


@triton.jit
def _read_batch(batch: "tl.tuple", cache: "tl.tuple") -> tuple[tl.tensor, ...]:
    """Each sequence's first row, new tokens, length and tiles. Wrong values are clamped, so that nothing is overrun."""
    sequences = tl.arange(0, batch.SEQUENCES_BLOCK)
    live, starts_ptrs = sequences < batch.num_sequences, batch.starts_ptr + sequences * batch.starts_stride
    starts = tl.minimum(tl.maximum(tl.load(starts_ptrs, live, 0), 0), batch.num_tokens)
    ends = tl.minimum(tl.maximum(tl.load(starts_ptrs + batch.starts_stride, live, 0), 0), batch.num_tokens)
    lengths = tl.load(batch.lengths_ptr + sequences * batch.lengths_stride, live, 0)
    lengths = tl.minimum(tl.maximum(lengths, 0), batch.capacity).to(tl.int32)
    counts = tl.where(ends - starts > batch.max_query_len, 0, tl.maximum(ends - starts, 0)).to(tl.int32)
    tiles = lengths // cache.BLOCK_SIZE * cache.TILES + tl.cdiv(lengths % cache.BLOCK_SIZE, cache.BLOCK_N)
    return starts.to(tl.int32), counts, lengths, tl.where(counts > 0, tiles, 0)


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def _block_of(cache: "tl.tuple", table_ptr: tl.tensor, tile: tl.tensor) -> tl.tensor:
    block = tl.load(table_ptr + tile // cache.TILES * cache.table_column_stride).to(tl.int64)
    return tl.minimum(tl.maximum(block, 0), cache.last_block)


@triton.jit
def _attend(
    queries: tl.tensor,
    last_seen: tl.tensor,
    cache: "tl.tuple",
    head_ptr: tl.tensor,
    table_ptr: tl.tensor,
    length: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weighted sum of some tiles' values for each column of `queries`, its largest score and its sum of weights.

    The keys are the products' rows, since Hopper's matrix instruction takes 64 rows and as few as 8 columns.
    """
    keys, columns = tl.arange(0, cache.BLOCK_N)[:, None], tl.arange(0, queries.shape[0])[None, :]
    peak = tl.full([queries.shape[1]], _LOWEST, tl.float32)
    total, acc = tl.zeros([cache.BLOCK_N, queries.shape[1]], tl.float32), tl.zeros(queries.shape, tl.float32)
    block = _block_of(cache, table_ptr, first_tile)
    for tile in range(first_tile, end_tile):
        slots = tile % cache.TILES * cache.BLOCK_N + keys
        positions = tile // cache.TILES * cache.BLOCK_SIZE + slots
        stored = (slots < cache.BLOCK_SIZE) & (positions < length)
        ptrs = head_ptr + block * cache.BLOCK_STRIDE + slots.to(tl.int64) * cache.SLOT_STRIDE + columns
        key = tl.load(ptrs, stored & (columns < cache.SIZE), 0.0)
        value = tl.load(ptrs + cache.SIZE, stored & (columns < cache.SIZE), 0.0)
        # Read a step ahead, it takes none of the pipeline's stages from the keys.
        block = _block_of(cache, table_ptr, tl.minimum(tile + 1, end_tile - 1))
        scores = tl.dot(dot_operand(key), dot_operand(queries), input_precision="ieee") * SCALE
        scores = tl.where(stored & (positions <= last_seen), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        total, peak = total * decay + weights, higher
        rounded = dot_operand(narrow(weights, value.dtype))
        acc = tl.dot(tl.trans(dot_operand(value)), rounded, acc * decay, input_precision="ieee")
    return acc, peak, tl.sum(total, 0)


@triton.jit
def attention_parts(
    q: "tl.tuple",
    batch: "tl.tuple",
    cache: "tl.tuple",
    parts: "tl.tuple",
    SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store the parts of one run of tiles, for one key head. A part's row r is head r % GROUP of token r // GROUP."""
    program, head = tl.program_id(0) // cache.HEADS, tl.program_id(0) % cache.HEADS
    columns, rows = tl.arange(0, parts.SIZE_BLOCK)[:, None], tl.arange(0, parts.ROWS)
    pdl_wait_then_release(PDL)
    starts, counts, lengths, tiles = _read_batch(batch, cache)
    ends, all_tiles = tl.cumsum(tiles, 0), tl.sum(tiles)
    run = tl.cdiv(all_tiles, parts.PROGRAMS)
    tile, end = program * run, tl.minimum((program + 1) * run, all_tiles)
    while tile < end:
        sequence = tl.sum((ends <= tile).to(tl.int32))
        start, count, length = _pick(starts, sequence), _pick(counts, sequence), _pick(lengths, sequence)
        before, last = _pick(ends - tiles, sequence), tl.minimum(_pick(ends, sequence), end)
        tokens, live = rows // parts.GROUP, rows < count * parts.GROUP
        offsets = (start + tokens).to(tl.int64) * q.stride + (head * parts.GROUP + rows % parts.GROUP) * cache.SIZE
        queries = tl.load(q.ptr + offsets[None, :] + columns, live[None, :] & (columns < cache.SIZE), 0.0)
        acc, peak, total = _attend(
            queries, (length - count + tokens)[None, :], cache, cache.ptr + head.to(tl.int64) * cache.HEAD_STRIDE,
            cache.table_ptr + sequence * cache.table_row_stride, length, tile - before, last - before, SCALE,
        )  # fmt: skip
        places = ((program + sequence) * cache.HEADS + head).to(tl.int64) * parts.ROWS + rows
        tl.store(parts.sums_ptr + places[None, :] * parts.SIZE_BLOCK + columns, acc, live[None, :])
        tl.store(parts.peaks_ptr + places, peak, live)
        tl.store(parts.totals_ptr + places, total, live)
        tile = last


@triton.jit
def attention_merge(
    out: "tl.tuple",
    batch: "tl.tuple",
    cache: "tl.tuple",
    parts: "tl.tuple",
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add up the parts of COLUMNS values of one token's query head, PARTS at a time."""
    pieces: tl.constexpr = parts.SIZE_BLOCK // COLUMNS
    heads: tl.constexpr = cache.HEADS * parts.GROUP
    token, head = tl.program_id(0) // (pieces * heads), tl.program_id(0) // pieces % heads
    columns = tl.program_id(0) % pieces * COLUMNS + tl.arange(0, COLUMNS)
    starts, counts, _, tiles = _read_batch(batch, cache)
    sequences, is_own = tl.arange(0, batch.SEQUENCES_BLOCK), (starts <= token) & (token < starts + counts)
    sequence = tl.max(tl.where(is_own & (tiles > 0), sequences, -1))
    before, run = (
        tl.sum(tl.where(sequences < sequence, tiles, 0)),
        tl.maximum(tl.cdiv(tl.sum(tiles), parts.PROGRAMS), 1),
    )
    end = tl.cdiv(before + _pick(tiles, sequence), run)
    row = (token - _pick(starts, sequence)) * parts.GROUP + head % parts.GROUP
    peak, total, acc = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(before // run, end, PARTS):
        pdl_wait_then_release(PDL)  # Before the loop, the assembler would move it above all that it should hide.
        programs = first + tl.arange(0, PARTS)
        places = ((programs + sequence) * cache.HEADS + head // parts.GROUP).to(tl.int64) * parts.ROWS + row
        live = programs < end
        peaks, totals = tl.load(parts.peaks_ptr + places, live, _LOWEST), tl.load(parts.totals_ptr + places, live, 0.0)
        sums = tl.load(parts.sums_ptr + places[:, None] * parts.SIZE_BLOCK + columns[None, :], live[:, None], 0.0)
        higher = tl.maximum(peak, tl.max(peaks))
        weights, decay = tl.exp2(peaks - higher), tl.exp2(peak - higher)
        acc, total = acc * decay + tl.sum(sums * weights[:, None], 0), total * decay + tl.sum(totals * weights)
        peak = higher
    pdl_wait_then_release(PDL)
    result = narrow(acc / tl.where(total == 0, 1.0, total), out.ptr.dtype.element_ty)
    tl.store(out.ptr + token.to(tl.int64) * out.stride + head * cache.SIZE + columns, result, columns < cache.SIZE)
