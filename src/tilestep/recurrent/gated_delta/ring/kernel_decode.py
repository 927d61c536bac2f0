"""A step of one token with a ring that the caller schedules, in one launch.

The true state is S = decay S0 + sum_i weight_i u_i k_i, with S0 in the pool. A token needs only S k and S q, so the
state is never rebuilt: each of those is a product with S0, and a sum over the ring's few rows.
"""

import triton
import triton.language as tl

from tilestep._device.cluster import cluster_arrive, cluster_wait, place_in_cluster
from tilestep._device.indexing import load_index
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter
from tilestep.recurrent.gated_delta.gpu.kernel_steps import open_sequence, prefetch_gates, row_of
from tilestep.recurrent.gated_delta.gpu.kernel_update import (
    PART_K,
    PART_Q,
    PART_V,
    PART_Z,
    head_inputs,
    load_head,
    load_token,
    normalise_keys,
    part_of,
    prefetch_states,
    store_head,
    store_window,
)
from tilestep.recurrent.gated_delta.kernel_gates import as_stored, gated_norm
from tilestep.recurrent.gated_delta.ring.kernel_ring import find_tokens, fold, prefetch_ring, tile


@triton.jit
def _load_held(ring: tl.tuple, sizes: tl.tuple, line: tl.tensor, head: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The keys, updates and log decays of the ring's first `count` rows."""
    rows, columns, lanes = tl.arange(0, ring.BLOCK), tl.arange(0, sizes.BLOCK_K), tl.arange(0, sizes.BLOCK_V)
    held = rows < count
    key_ptrs = tile(ring.keys, line, head // sizes.group, rows[:, None], columns[None, :])
    update_ptrs = tile(ring.updates, line, head, rows[:, None], lanes[None, :])
    return (
        tl.load(key_ptrs, held[:, None] & (columns[None, :] < sizes.K), 0.0),
        tl.load(update_ptrs, held[:, None] & (lanes[None, :] < sizes.V), 0.0),
        tl.load(tile(ring.log_decays, line, head, rows, rows * 0), held, 0.0),
    )


@triton.jit
def _times_state(folded: tl.tensor, held: tl.tuple, k: tl.tensor, q: tl.tensor) -> tl.tuple:
    """S k and S q. `folded` is S0 as `folded_tile` lays it out."""
    keys, updates, log_decays = held
    run: tl.constexpr = folded.shape[1]
    state = tl.reshape(folded, [k.shape[0] // run, updates.shape[1], run]).to(tl.float32)
    rows = tl.arange(0, log_decays.shape[0])
    weights = tl.exp(tl.sum(tl.where(rows[None, :] > rows[:, None], log_decays[None, :], 0.0), 1))
    from_pool: tl.tuple = ()
    from_ring: tl.tuple = ()
    for i in tl.static_range(2):
        vector = (k, q)[i]
        from_pool += (tl.sum(tl.sum(state * tl.reshape(vector, [state.shape[0], 1, run]), 0), 1),)
        from_ring += (updates.to(tl.float32) * (weights * tl.sum(keys.to(tl.float32) * vector[None, :], 1))[:, None],)
    return tl.split(tl.exp(tl.sum(log_decays)) * tl.join(*from_pool) + tl.sum(tl.join(*from_ring), 0))


@triton.jit
def _append(
    ring: tl.tuple, sizes: tl.tuple, place: tl.tuple, k: tl.tensor, update: tl.tensor, log_decay: tl.tensor
) -> None:
    """Each value head stores the same key, so that its own fold need not wait for another program."""
    line, head, _, row = place
    columns, lanes = tl.arange(0, sizes.BLOCK_K), tl.arange(0, sizes.BLOCK_V)
    key_ptrs = tile(ring.keys, line, head // sizes.group, row, columns)
    tl.store(key_ptrs, narrow(k, ring.keys.ptr.dtype.element_ty), columns < sizes.K)
    update_ptrs = tile(ring.updates, line, head, row, lanes)
    tl.store(update_ptrs, narrow(update, ring.updates.ptr.dtype.element_ty), lanes < sizes.V)
    tl.store(tile(ring.log_decays, line, head, row, row * 0), log_decay)


@triton.jit
def delta_ring_decode(
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    conv: tl.tuple,
    gates: tl.tuple,
    norm: tl.tuple,
    pool: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    PREFETCH: tl.constexpr,
    FIRST_WAVE: tl.constexpr,
    SETTLED: tl.constexpr,
    CLUSTER: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Run the conv, the recurrence and the norm, with the programs and clusters of `delta_update`.

    With SETTLED, a program has one value head, and loads all but its token before it waits. In a large batch only
    the FIRST_WAVE sequences ask L2 for their states, since the others' programs start when the wait is long over.
    """
    heads: tl.constexpr = sizes.group // CLUSTER
    cluster, rank = place_in_cluster(CLUSTER, PTX)
    key_head, sequence = cluster % sizes.k_heads, cluster // sizes.k_heads
    first_head, valid = key_head * sizes.group + rank * heads, sequence < batch.num_seqs
    if PREFETCH:
        prefetch_gates(gates, first_head)
    if not SETTLED:
        if PREFETCH:
            prefetch_states(sizes, conv, pool, batch, None, sequence, first_head, heads)
            prefetch_ring(ring, sizes, batch, sequence, key_head)
        elif FIRST_WAVE > 0:
            if sequence < FIRST_WAVE:
                prefetch_states(sizes, conv, pool, batch, None, sequence, first_head, heads)
        pdl_wait_then_release(PDL)
    line, live, resumes = open_sequence(batch, None, sequence, sequence, valid, True)
    oldest, count = find_tokens(ring, line, sequence, valid)
    flushes = load_index(ring.flush.ptr, sequence, ring.flush.stride, valid, 0) != 0
    if not live:
        if SETTLED:
            pdl_wait_then_release(PDL)
        own_row, has_row = row_of(batch, sequence, valid)
        for member in range(heads):
            store_head(out, sizes, first_head + member, own_row, has_row, tl.zeros([sizes.BLOCK_V], tl.float32))
        return

    lanes, history_ptr = tl.arange(0, sizes.BLOCK_V), conv.pool_ptr + line * conv.line_stride
    norm_weight = tl.load(norm.weight.ptr + lanes.to(tl.int64) * norm.weight.stride, mask=lanes < sizes.V)
    for member in range(heads):
        head = first_head + member
        if not SETTLED:
            token = load_token(qkvz, batch, gates, sizes, head, sequence, live, PTX)
        history, taps, bias, folded = load_head(sizes, conv, pool, history_ptr, line, resumes, head)
        held = _load_held(ring, sizes, line, head, count)
        if SETTLED:
            pdl_wait_then_release(PDL)
            token = load_token(qkvz, batch, gates, sizes, head, sequence, live, PTX)
        row, found, loaded, beta, log_decay = token
        x = loaded.to(tl.float32)
        part, _, channels, used = head_inputs(sizes, head)
        filtered = used & (part != PART_Z)
        inputs = normalise_keys(tl.where(filtered, apply_filter(conv, history + (x,), taps, bias, PTX), x), sizes)
        tl.debug_barrier()  # Every thread must have read the old conv state before another overwrites it.
        cluster_arrive(CLUSTER, PTX)
        k, q = part_of(inputs, PART_K, sizes.BLOCK_K), part_of(inputs, PART_Q, sizes.BLOCK_K)
        with_k, with_q = _times_state(folded, held, k, q)
        update = beta * (part_of(inputs, PART_V, sizes.BLOCK_V) - tl.exp(log_decay) * with_k)
        o, z = tl.exp(log_decay) * with_q + tl.sum(k * q) * update, part_of(inputs, PART_Z, sizes.BLOCK_V)
        store_head(out, sizes, head, row, found, gated_norm(o, z, norm_weight, norm.eps, sizes.V, norm.silu_gate, PTX))
        _append(ring, sizes, (line, head, oldest, count), k, update, log_decay)
        cluster_wait(CLUSTER, PTX)
        window = history + (x if loaded.dtype == conv.pool_ptr.dtype.element_ty else as_stored(x, conv.pool_ptr),)
        owned = filtered & ((part == PART_V) | (head % sizes.group == sizes.group - 1))
        store_window(conv, history_ptr + channels * conv.channel_stride, owned, window, 0, 1, False)
        if flushes:
            tl.debug_barrier()  # The fold reads the row that was just stored.
            fold(ring, pool, sizes, (line, head, oldest, count + 1))
