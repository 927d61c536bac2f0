"""A settled verify step of a few sequences in one launch, with the bits of the usual two."""

import triton
import triton.language as tl

from tilestep._device.cluster import cluster_arrive, cluster_wait, place_in_cluster
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, update_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import unzip, zip_columns
from tilestep.recurrent.gated_delta.gpu.kernel_steps import open_sequence, prefetch_gates
from tilestep.recurrent.gated_delta.ring.kernel_apply import load_norm_weight, load_z, store_results, store_zeros
from tilestep.recurrent.gated_delta.ring.kernel_ring import (
    dot_halves,
    find_tokens,
    rebuild_chunk,
    split,
    store_chunk,
    weigh_tokens,
)
from tilestep.recurrent.gated_delta.ring.kernel_tokens import (
    append_decays,
    append_keys,
    convolve,
    decay_so_far,
    key_filters,
    normalise,
    solve,
    store_past,
    token_gates,
    token_rows,
    value_filter,
)
from tilestep.recurrent.gated_delta.ring.state_ring import MAX_QUERY_LEN

_TOKENS = tl.constexpr(MAX_QUERY_LEN)


@triton.jit
def _as_columns(solved: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    """The a (FIELD = 0) or the base (1) of each token's update, and then of its output, as a matrix's columns.

    Each vector has two copies of the head. The updates are taken from the first, and the outputs from the second.
    """
    size: tl.constexpr = solved[0][FIELD].shape[0] // 2
    is_first = tl.arange(0, 2 * size) < size
    columns: tl.tuple = ()
    for token in tl.static_range(_TOKENS):
        if token < len(solved):
            columns += (tl.where(is_first, solved[token][FIELD], solved[token][2 + FIELD]),)
        else:
            columns += (tl.zeros([2 * size], tl.float32),)
    copies = tl.reshape(zip_columns(columns, 0, 1, _TOKENS), [2, size, _TOKENS])
    return tl.reshape(tl.permute(copies, (1, 0, 2)), [size, 2 * _TOKENS])


@triton.jit
def _multiply(chunks: tl.tuple, operand: tl.tensor) -> tl.tensor:
    """The product of a state, whose chunks are in halves, with `operand`."""
    height: tl.constexpr = chunks[0][0].shape[1]
    pieces = unzip(tl.trans(tl.reshape(operand, [len(chunks), height * operand.shape[1]])))
    product = tl.zeros([chunks[0][0].shape[0], operand.shape[1]], tl.float32)
    for index in tl.static_range(len(chunks)):
        product = dot_halves(chunks[index], split(tl.reshape(pieces[index], [height, operand.shape[1]])), product)
    return product


@triton.jit
def delta_ring_verify(
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    conv: tl.tuple,
    gates: tl.tuple,
    norm: tl.tuple,
    pool: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    accepted: tl.tuple,
    max_conv_accepted: tl.int64,
    TOKENS: tl.constexpr,
    SUMS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one value head of one sequence, and those of a key head are a cluster.

    It rebuilds and folds its state while the kernel before it is still making the tokens.
    """
    cluster, rank = place_in_cluster(sizes.group, PTX)
    number, key_head = cluster // sizes.k_heads, cluster % sizes.k_heads
    head = key_head * sizes.group + rank
    if PDL:
        prefetch_gates(gates, head)
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, tl.full([], TOKENS, tl.int32)
    )
    first_column = history_column(accepted.ptr, accepted.stride, sequence, batch.num_seqs, max_conv_accepted)
    line, live, _ = open_sequence(batch, None, sequence, start, valid, True)
    if not live:
        # Waiting holds a core. Yet one program must, so that this kernel's end means that of the one before it.
        if (length > 0) | (tl.program_id(0) == 0):
            pdl_wait_then_release(PDL)
        store_zeros(out, sizes, batch, head, start, length)
        return
    oldest, count = find_tokens(ring, line, sequence, live)
    place, rows = (line, head, oldest, count), token_rows(batch, start, length, TOKENS)
    history_ptr = conv.pool_ptr + line * conv.line_stride + first_column * conv.column_stride
    q_filter, k_filter = key_filters(conv, sizes, history_ptr, key_head, 2)
    v_filter, weight = value_filter(conv, sizes, history_ptr, head, 2), load_norm_weight(norm, sizes)
    total, weighed = decay_so_far(ring, place, length), weigh_tokens(ring, sizes, *place)
    rebuilt: tl.tuple = ()
    for first in tl.static_range(0, sizes.BLOCK_K, ring.CHUNK):
        rebuilt += (rebuild_chunk(ring, pool, sizes, place, weighed, first),)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(rebuilt)):
        if count + length > ring.WINDOW:
            store_chunk(pool, sizes, place, index * ring.CHUNK, rebuilt[index])
        chunks += (split(rebuilt[index]),)

    pdl_wait_then_release(PDL)
    q, q_past = convolve(qkvz, conv, q_filter, rows, PTX)
    k, k_past = convolve(qkvz, conv, k_filter, rows, PTX)
    v, v_past = convolve(qkvz, conv, v_filter, rows, PTX)
    own_gates, gating = token_gates(gates, sizes, head, rows, PTX), load_z(qkvz, sizes, batch, head, start, length)
    unit_q, unit_k, pairs = normalise(q, k, sizes, SUMS)
    tl.debug_barrier()  # Every thread must have read the old conv state before another overwrites it.
    cluster_arrive(sizes.group, PTX)
    solved = solve(unit_q, unit_k, pairs, v, own_gates)
    results = tl.trans(_as_columns(solved, 1) + _multiply(chunks, _as_columns(solved, 0)))
    store_results(out, sizes, norm, ring, place, results, gating, weight, length, PTX)
    append_decays(ring, place, total, own_gates, length)
    store_past(conv, line, v_past, length)
    cluster_wait(sizes.group, PTX)
    if rank == sizes.group - 1:
        append_keys(ring, sizes, place, unit_k, length)
        store_past(conv, line, q_past, length)
        store_past(conv, line, k_past, length)
