"""A ring step's second launch, which reads each state once: it multiplies that by the step's vectors, and norms."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import update_bounds
from tilestep.recurrent.gated_delta.gpu.kernel_steps import open_sequence, row_of, value_column
from tilestep.recurrent.gated_delta.gpu.kernel_update import folded_tile, store_head
from tilestep.recurrent.gated_delta.kernel_gates import gated_norm
from tilestep.recurrent.gated_delta.ring.kernel_ring import (
    corner,
    dot_halves,
    find_tokens,
    rebuild_chunk,
    split,
    store_chunk,
    tile,
    weigh_tokens,
)
from tilestep.recurrent.gated_delta.ring.state_ring import MAX_QUERY_LEN

# The product has a column for each token's update, and then one for each token's output.
_TOKENS = tl.constexpr(MAX_QUERY_LEN)


@triton.jit
def _vectors(sizes: tl.tuple, head: tl.tensor, start: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """The place in scratch of each column's vector, and whether the step has it."""
    columns = tl.arange(0, 2 * _TOKENS)
    tokens = columns % _TOKENS
    return ((start + tokens).to(tl.int64) * sizes.v_heads + head) * 2 + columns // _TOKENS, tokens < length


@triton.jit
def _load_operands(
    operands_ptr: tl.tensor, sizes: tl.tuple, vectors: tl.tuple, first: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    ptrs = operands_ptr + vectors[0][None, :] * (2 * sizes.BLOCK_K) + (first + tl.arange(0, CHUNK))[:, None]
    return tl.load(ptrs, vectors[1][None, :], 0.0), tl.load(ptrs + sizes.BLOCK_K, vectors[1][None, :], 0.0)


@triton.jit
def _stream(
    ring: tl.tuple,
    pool: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    weighed: tl.tuple,
    operands_ptr: tl.tensor,
    vectors: tl.tuple,
    STAGES: tl.constexpr,
    FOLDS: tl.constexpr,
) -> tl.tensor:
    """The product, with one chunk of the state in registers at a time."""
    product = tl.zeros([sizes.BLOCK_V, 2 * _TOKENS], tl.float32)
    for first in tl.range(0, sizes.BLOCK_K, ring.CHUNK, num_stages=STAGES):
        operands = _load_operands(operands_ptr, sizes, vectors, first, ring.CHUNK)
        chunk = rebuild_chunk(ring, pool, sizes, place, weighed, first)
        if FOLDS:
            store_chunk(pool, sizes, place, first, chunk)
        product = dot_halves(split(chunk), operands, product)
    return product


@triton.jit
def _load_bases(bases_ptr: tl.tensor, sizes: tl.tuple, vectors: tl.tuple) -> tl.tensor:
    lanes = tl.arange(0, sizes.BLOCK_V)[None, :]
    return tl.load(bases_ptr + vectors[0][:, None] * sizes.BLOCK_V + lanes, vectors[1][:, None], 0.0)


@triton.jit
def load_norm_weight(norm: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    lanes = tl.arange(0, sizes.BLOCK_V)[None, :]
    return tl.load(norm.weight.ptr + lanes.to(tl.int64) * norm.weight.stride, lanes < sizes.V, 0.0)


@triton.jit
def load_z(
    qkvz: tl.tuple, sizes: tl.tuple, batch: tl.tuple, head: tl.tensor, start: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """The row of each of the product's columns, whether it is an output that has one, and its z."""
    columns, lanes = tl.arange(0, 2 * _TOKENS), tl.arange(0, sizes.BLOCK_V)[None, :]
    rows, found = row_of(batch, start + columns % _TOKENS, (columns % _TOKENS < length) & (columns >= _TOKENS))
    z_columns = (sizes.z_offset + value_column(sizes, head) + lanes).to(tl.int64)
    mask = found[:, None] & (lanes < sizes.V)
    return rows, mask, tl.load(qkvz.ptr + rows[:, None] * qkvz.row_stride + z_columns * qkvz.column_stride, mask, 0.0)


@triton.jit
def store_results(
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    ring: tl.tuple,
    place: tl.tuple,
    results: tl.tensor,
    gating: tl.tuple,
    weight: tl.tensor,
    length: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """Norm and store the outputs among `results`, and append the updates. `gating` is what `load_z` returns."""
    line, head, oldest, count = place
    rows, mask, z = gating
    columns, lanes = tl.arange(0, 2 * _TOKENS)[:, None], tl.arange(0, sizes.BLOCK_V)[None, :]
    y = gated_norm(tl.where(lanes < sizes.V, results, 0.0), z, weight, norm.eps, sizes.V, norm.silu_gate, PTX)
    out_ptrs = out.ptr + rows[:, None] * out.row_stride + (head * sizes.V + lanes).to(tl.int64) * out.column_stride
    tl.store(out_ptrs, narrow(y, out.ptr.dtype.element_ty), mask)
    update_ptrs = tile(ring.updates, line, head, (oldest + count + columns) % ring.ROWS, lanes)
    tl.store(update_ptrs, narrow(results, ring.updates.ptr.dtype.element_ty), (columns < length) & (lanes < sizes.V))


@triton.jit
def store_zeros(
    out: tl.tuple, sizes: tl.tuple, batch: tl.tuple, head: tl.tensor, start: tl.tensor, length: tl.tensor
) -> None:
    for token in range(length):
        row, found = row_of(batch, start + token, token < length)
        store_head(out, sizes, head, row, found, tl.zeros([sizes.BLOCK_V], tl.float32))


@triton.jit
def delta_ring_apply(
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    pool: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    operands_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    AHEAD: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish one value head of one sequence, append its updates, and fold its ring if that is due.

    The state before the step needs nothing from the first launch. So with AHEAD a program rebuilds all of it while
    that runs. Otherwise it only asks L2 for it, and keeps few registers so that several programs share a core. Both
    ways make the same products in the same order.
    """
    number, head = tl.program_id(0) // sizes.v_heads, tl.program_id(0) % sizes.v_heads
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, tl.full([], TOKENS, tl.int32)
    )
    line, live, _ = open_sequence(batch, None, sequence, start, valid, True)
    if not live:  # Waiting would hold a core that a live program needs.
        store_zeros(out, sizes, batch, head, start, length)
        return
    if PTX and not AHEAD:
        offsets, inside = folded_tile(pool, sizes, 128)
        prefetch(corner(pool, line, head) + offsets, inside)
    oldest, count = find_tokens(ring, line, sequence, live)
    place, vectors = (line, head, oldest, count), _vectors(sizes, head, start, length)
    folds = count + length > ring.WINDOW
    weighed = weigh_tokens(ring, sizes, *place)
    if AHEAD:
        chunks: tl.tuple = ()
        for first in tl.static_range(0, sizes.BLOCK_K, ring.CHUNK):
            chunks += (rebuild_chunk(ring, pool, sizes, place, weighed, first),)
        pdl_wait_then_release(PDL)
        operands: tl.tuple = ()
        for index in tl.static_range(len(chunks)):
            operands += (_load_operands(operands_ptr, sizes, vectors, index * ring.CHUNK, ring.CHUNK),)
        bases, gating = _load_bases(bases_ptr, sizes, vectors), load_z(qkvz, sizes, batch, head, start, length)
        weight = load_norm_weight(norm, sizes)
        product = tl.zeros([sizes.BLOCK_V, 2 * _TOKENS], tl.float32)
        for index in tl.static_range(len(chunks)):
            product = dot_halves(split(chunks[index]), operands[index], product)
    else:
        pdl_wait_then_release(PDL)
        if folds:
            product = _stream(ring, pool, sizes, place, weighed, operands_ptr, vectors, STAGES, True)
        else:
            product = _stream(ring, pool, sizes, place, weighed, operands_ptr, vectors, STAGES, False)
        bases, gating = _load_bases(bases_ptr, sizes, vectors), load_z(qkvz, sizes, batch, head, start, length)
        weight = load_norm_weight(norm, sizes)
    store_results(out, sizes, norm, ring, place, bases + tl.trans(product), gating, weight, length, PTX)
    if AHEAD:
        if folds:
            for index in tl.static_range(len(chunks)):
                store_chunk(pool, sizes, place, index * ring.CHUNK, chunks[index])
