"""Steps that the ring's kernels share. A state is rebuilt a chunk of its columns at a time, on the matrix units."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.indexing import load_index
from tilestep._device.math import dot_operand, narrow
from tilestep.recurrent.gated_delta.gpu.kernel_steps import is_line


@triton.jit
def split(values: tl.tensor) -> tuple[tl.tensor, ...]:
    """fp32 values as two bf16 halves, whose sum has 16 bits of each and all of its range."""
    high = narrow(values, tl.bfloat16)
    return high, narrow(values - high.to(tl.float32), tl.bfloat16)


@triton.jit
def dot_halves(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """acc + a b, for operands in halves. The product of the two low ones is too small to matter."""
    acc = tl.dot(dot_operand(a[1]), dot_operand(b[0]), acc, input_precision="ieee")
    acc = tl.dot(dot_operand(a[0]), dot_operand(b[1]), acc, input_precision="ieee")
    return tl.dot(dot_operand(a[0]), dot_operand(b[0]), acc, input_precision="ieee")


@triton.jit
def corner(pool: tl.tuple, line: tl.tensor, head: tl.tensor) -> tl.tensor:
    return pool.ptr + line * pool.line_stride + head.to(tl.int64) * pool.head_stride


@triton.jit
def tile(pool: tl.tuple, line: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into one head's matrix of a pool. `rows` and `columns` broadcast against each other."""
    return corner(pool, line, head) + (rows.to(tl.int64) * pool.v_stride + columns.to(tl.int64) * pool.k_stride)


@triton.jit
def find_tokens(ring: tl.tuple, line: tl.tensor, sequence: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row of a sequence's oldest token, and the number of its tokens. Wrong values are clamped."""
    if ring.cursors.ptr is None:
        start = tl.full([], 0, tl.int64)
        count = tl.minimum(load_index(ring.positions.ptr, sequence, ring.positions.stride, live, 0), ring.ROWS - 1)
    else:
        start = load_index(ring.cursors.ptr, line, ring.cursors.row_stride, live, 0)
        count = load_index(ring.cursors.ptr + ring.cursors.column_stride, line, ring.cursors.row_stride, live, 0)
        start, count = tl.minimum(tl.maximum(start, 0), ring.ROWS - 1), tl.minimum(count, ring.WINDOW)
    return start.to(tl.int32), tl.maximum(count, 0).to(tl.int32)


@triton.jit
def weigh_tokens(
    ring: tl.tuple, sizes: tl.tuple, line: tl.tensor, head: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """What is left of the pool's state after `count` tokens, and of each one's update, as [V, tokens] in halves."""
    tokens, lanes = tl.arange(0, ring.BLOCK), tl.arange(0, sizes.BLOCK_V)[:, None]
    rows, held = (start + tokens) % ring.ROWS, tokens < count
    totals = tl.load(tile(ring.log_decays, line, head, rows, rows * 0), held, 0.0, cache_modifier=".cg")
    ptrs, mask = tile(ring.updates, line, head, rows[None, :], lanes), held[None, :] & (lanes < sizes.V)
    updates = tl.load(ptrs, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    if ring.cursors.ptr is None:
        totals = tl.cumsum(totals, 0)
    last = tl.sum(tl.where(tokens == count - 1, totals, 0.0))
    return tl.exp(last), split(updates * tl.where(held, tl.exp(last - totals), 0.0)[None, :])


@triton.jit
def rebuild_chunk(
    ring: tl.tuple, pool: tl.tuple, sizes: tl.tuple, place: tl.tuple, weighed: tl.tuple, first: tl.tensor
) -> tl.tensor:
    """ring.CHUNK columns of the true state. `place` is the line, the head, and what `find_tokens` returns."""
    line, head, start, count = place
    decay, updates = weighed
    lanes, columns = tl.arange(0, sizes.BLOCK_V)[:, None], first + tl.arange(0, ring.CHUNK)[None, :]
    state = tl.load(tile(pool, line, head, lanes, columns), (lanes < sizes.V) & (columns < sizes.K), 0.0)
    tokens = tl.arange(0, ring.BLOCK)[:, None]
    ptrs = tile(ring.keys, line, head // sizes.group, (start + tokens) % ring.ROWS, columns)
    keys = tl.load(ptrs, (tokens < count) & (columns < sizes.K), 0.0, cache_modifier=".cg").to(tl.float32)
    # The matrix units round their sums toward zero. As their accumulator, a state would shrink a little in every fold.
    added = dot_halves(updates, split(keys), tl.zeros(state.shape, tl.float32))
    return tl.fma(state.to(tl.float32), tl.broadcast_to(decay, state.shape), added)


@triton.jit
def store_chunk(pool: tl.tuple, sizes: tl.tuple, place: tl.tuple, first: tl.tensor, chunk: tl.tensor) -> None:
    lanes, columns = tl.arange(0, sizes.BLOCK_V)[:, None], first + tl.arange(0, chunk.shape[1])[None, :]
    ptrs = tile(pool, place[0], place[1], lanes, columns)
    tl.store(ptrs, narrow(chunk, pool.ptr.dtype.element_ty), (lanes < sizes.V) & (columns < sizes.K))


@triton.jit
def fold(ring: tl.tuple, pool: tl.tuple, sizes: tl.tuple, place: tl.tuple) -> None:
    """Write one head's true state to the pool."""
    weighed = weigh_tokens(ring, sizes, *place)
    for first in range(0, sizes.BLOCK_K, ring.CHUNK):
        store_chunk(pool, sizes, place, first, rebuild_chunk(ring, pool, sizes, place, weighed, first))


@triton.jit
def _prefetch_rows(pool: tl.tuple, line: tl.tensor, head: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr) -> None:
    """Ask L2 for the first four cache lines of each row of a head's ring."""
    rows, lines = tl.arange(0, 128) // 4, tl.arange(0, 128) % 4
    inside = (rows < ROWS) & (lines * 1024 < pool.v_stride * pool.ptr.dtype.element_ty.primitive_bitwidth)
    row_ptrs = corner(pool, line, head) + rows.to(tl.int64) * pool.v_stride
    prefetch(row_ptrs + lines * (1024 // pool.ptr.dtype.element_ty.primitive_bitwidth), mask & inside)


@triton.jit
def prefetch_ring(ring: tl.tuple, sizes: tl.tuple, batch: tl.tuple, sequence: tl.tensor, key_head: tl.tensor) -> None:
    """The line may not be written yet, and a wrong one does no harm."""
    listed = (sequence >= 0) & (sequence < batch.num_seqs)
    line = load_index(batch.state_indices.ptr, sequence, batch.state_indices.stride, listed, -1, True)
    live = is_line(batch, line)
    if ring.cursors.ptr is not None:
        prefetch(ring.cursors.ptr + line * ring.cursors.row_stride, live)
    _prefetch_rows(ring.keys, line, key_head, live, ring.ROWS)
    for member in range(sizes.group):
        _prefetch_rows(ring.updates, line, key_head * sizes.group + member, live, ring.ROWS)
        _prefetch_rows(ring.log_decays, line, key_head * sizes.group + member, live, ring.ROWS)
