"""A ring step's first launch, which does all that needs no state.

With S as the state before the step, each token's update and output are affine in S: u = base + S a, and likewise o.
For the first token, a = -beta decay k and base = beta v. Later ones also take in the earlier tokens' a and base, by the
products of their keys. This kernel works those out, so the next one has only to multiply S by a few vectors.
"""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, update_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias, unzip, zip_columns
from tilestep.recurrent.conv.gpu.kernel_rows import load_history, store_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import load_gates, open_sequence, row_of, value_column
from tilestep.recurrent.gated_delta.gpu.kernel_update import prefetch_states
from tilestep.recurrent.gated_delta.kernel_gates import as_stored, inverse_length
from tilestep.recurrent.gated_delta.ring.kernel_ring import corner, find_tokens, prefetch_ring, split, tile


@triton.jit
def _convolve(
    qkvz: tl.tuple,
    conv: tl.tuple,
    history_ptr: tl.tensor,
    rows: tl.tuple,
    column: tl.tensor,
    channel: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tuple, ...]:
    """One head's q, k or v for each token, and its history and inputs as the pool will hold them."""
    lanes = tl.arange(0, BLOCK)
    used, channels, columns = lanes < SIZE, (channel + lanes).to(tl.int64), (column + lanes).to(tl.int64)
    past = load_history(history_ptr + channels * conv.channel_stride, conv.column_stride, used, conv.width - 1)
    taps = load_history(conv.weight_ptr + channels * conv.weight_stride, conv.tap_stride, used, conv.width)
    bias = tl.where(used, fetch_bias(conv, channels, used).to(tl.float32), 0.0)
    results: tl.tuple = ()
    for token in tl.static_range(len(rows)):
        row, found = rows[token]
        x = tl.load(qkvz.ptr + row * qkvz.row_stride + columns * qkvz.column_stride, used & found, 0.0).to(tl.float32)
        results += (apply_filter(conv, past[token:] + (x,), taps, bias, PTX),)
        past += (x if qkvz.ptr.dtype == conv.pool_ptr.dtype else as_stored(x, conv.pool_ptr),)
    return results, past


@triton.jit
def _store_past(
    conv: tl.tuple, line: tl.tensor, past: tl.tuple, channel: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> None:
    """The line keeps concat(history, x) without its first column, as after a verify step of `delta_update`."""
    lanes = tl.arange(0, past[0].shape[0])
    ptrs = conv.pool_ptr + line * conv.line_stride + (channel + lanes).to(tl.int64) * conv.channel_stride
    store_rows(ptrs, conv.column_stride, past[1:], lanes < SIZE, 0, conv.width - 2 + length)


@triton.jit
def _sum_each(vectors: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """The sum of each vector, in one exchange among the warps. COUNT is their number, rounded up to a power of two."""
    for _ in tl.static_range(COUNT - len(vectors)):
        vectors += (tl.zeros_like(vectors[0]),)
    stacked = tl.reshape(zip_columns(vectors, 0, 1, COUNT), [vectors[0].shape[0], COUNT])
    return unzip(tl.sum(stacked, 0, keep_dims=True))


@triton.jit
def _normalise(q: tl.tuple, k: tl.tuple, K: tl.constexpr, SUMS: tl.constexpr) -> tuple[tl.tuple, ...]:
    """The unit queries and keys. Then for each token t and each s <= t, the pair k_s . k_t and k_s . q_t."""
    products: tl.tuple = ()
    for t in tl.static_range(len(q)):  # Token t's products start at t (t + 2).
        products += (q[t] * q[t],)
        for s in tl.static_range(t + 1):
            products += (k[s] * k[t], k[s] * q[t])
    sums = _sum_each(products, SUMS)
    unit_q: tl.tuple = ()
    unit_k: tl.tuple = ()
    scales: tl.tuple = ()
    pairs: tl.tuple = ()
    for t in tl.static_range(len(q)):
        q_scale = inverse_length(sums[t * (t + 2)]) * K**-0.5
        scales += (inverse_length(sums[t * (t + 4) + 1]),)
        unit_q += (q[t] * q_scale,)
        unit_k += (k[t] * scales[t],)
        for s in tl.static_range(t + 1):
            with_k, with_q = sums[t * (t + 2) + 2 * s + 1], sums[t * (t + 2) + 2 * s + 2]
            pairs += ((with_k * scales[s] * scales[t], with_q * scales[s] * q_scale),)
    return unit_q, unit_k, pairs


@triton.jit
def _solve(q: tl.tuple, k: tl.tuple, pairs: tl.tuple, v: tl.tuple, gates: tl.tuple) -> tl.tuple:
    """Each token's a and base, for its update and then its output. No token reads a later one, which may be NaN."""
    solved: tl.tuple = ()
    for t in tl.static_range(len(q)):
        update_a, update_base = tl.zeros_like(k[t]), tl.zeros_like(v[t])
        output_a, output_base = tl.zeros_like(k[t]), tl.zeros_like(v[t])
        beta, decay = gates[t][0], tl.exp(gates[t][1])
        for back in tl.static_range(1, t + 1):  # `decay` is that between token t - back and token t.
            with_k, with_q = pairs[t * (t + 3) // 2 - back]
            a, base = solved[t - back][0], solved[t - back][1]
            update_a, update_base = update_a + with_k * decay * a, update_base + with_k * decay * base
            output_a, output_base = output_a + with_q * decay * a, output_base + with_q * decay * base
            decay *= tl.exp(gates[t - back][1])
        update_a, update_base = -beta * (decay * k[t] + update_a), beta * (v[t] - update_base)
        own = pairs[t * (t + 3) // 2][1]
        solved += ((update_a, update_base, decay * q[t] + output_a + own * update_a, output_base + own * update_base),)
    return solved


@triton.jit
def _store_solved(
    operands_ptr: tl.tensor, bases_ptr: tl.tensor, place: tl.tensor, solved: tl.tuple, mask: tl.tensor
) -> None:
    """Store one token's share of a head: its two a in halves, and its two bases."""
    for kind in tl.static_range(2):
        halves, base = split(solved[2 * kind]), solved[2 * kind + 1]
        tl.store(bases_ptr + (place * 2 + kind) * base.shape[0] + tl.arange(0, base.shape[0]), base, mask)
        for half in tl.static_range(2):
            offsets = (place * 4 + 2 * kind + half) * halves[0].shape[0] + tl.arange(0, halves[0].shape[0])
            tl.store(operands_ptr + offsets, halves[half], mask)


@triton.jit
def delta_ring_prepare(
    qkvz: tl.tuple,
    sizes: tl.tuple,
    conv: tl.tuple,
    gates: tl.tuple,
    pool: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    accepted: tl.tuple,
    operands_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    max_conv_accepted: tl.int64,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    SUMS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve a key head of one sequence with its value heads, HEADS at a time, and append its keys and log decays.

    Each token is a vector of its own, with a lane for each thread, so the threads meet only to sum the keys' products.
    """
    number, key_head = tl.program_id(0) // sizes.k_heads, tl.program_id(0) % sizes.k_heads
    if PREFETCH:
        early = number - (batch.starts.ptr is not None)
        prefetch_states(sizes, conv, pool, batch, None, early, key_head * sizes.group, sizes.group)
        prefetch_ring(ring, sizes, batch, early, key_head)
    pdl_wait_then_release(PDL)
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, tl.full([], TOKENS, tl.int32)
    )
    first_column = history_column(accepted.ptr, accepted.stride, sequence, batch.num_seqs, max_conv_accepted)
    line, live, _ = open_sequence(batch, None, sequence, start, valid, True)
    if not live:
        return
    oldest, count = find_tokens(ring, line, sequence, live)
    rows: tl.tuple = ()
    for token in tl.static_range(TOKENS):
        rows += (row_of(batch, start + token, token < length),)
    history_ptr = conv.pool_ptr + line * conv.line_stride + first_column * conv.column_stride
    q_column, q_channel = key_head * sizes.key_step, key_head * sizes.K
    k_column, k_channel = q_column + sizes.k_offset, q_channel + sizes.key_dim
    q, q_past = _convolve(qkvz, conv, history_ptr, rows, q_column, q_channel, sizes.K, sizes.BLOCK_K, PTX)
    k, k_past = _convolve(qkvz, conv, history_ptr, rows, k_column, k_channel, sizes.K, sizes.BLOCK_K, PTX)
    for first in range(0, sizes.group, HEADS):
        # All loads come before the first store, so that they are in flight together.
        members: tl.tuple = ()
        for member in tl.static_range(HEADS):
            head = key_head * sizes.group + first + member
            v_column, v_channel = sizes.v_offset + value_column(sizes, head), 2 * sizes.key_dim + head * sizes.V
            v, v_past = _convolve(qkvz, conv, history_ptr, rows, v_column, v_channel, sizes.V, sizes.BLOCK_V, PTX)
            own_gates: tl.tuple = ()
            for token in tl.static_range(TOKENS):
                own_gates += (load_gates(gates, sizes, head, rows[token][0], rows[token][1], PTX),)
            latest = ((oldest + count - 1) % ring.ROWS).to(tl.int64) * ring.log_decays.v_stride
            goes_on = (count > 0) & (count + length <= ring.WINDOW)  # After a fold, the sums start again.
            total = tl.load(corner(ring.log_decays, line, head) + latest, goes_on, 0.0)
            members += ((head, v_channel, v, v_past, own_gates, total),)
        unit_q, unit_k, pairs = _normalise(q, k, sizes.K, SUMS)
        tl.debug_barrier()  # Every thread must have read the old conv state before another overwrites it.
        for member in tl.static_range(HEADS):
            head, v_channel, v, v_past, own_gates, total = members[member]
            solved = _solve(unit_q, unit_k, pairs, v, own_gates)
            for token in tl.static_range(TOKENS):
                place = (start + token).to(tl.int64) * sizes.v_heads + head
                _store_solved(operands_ptr, bases_ptr, place, solved[token], token < length)
                row = (oldest + count + token) % ring.ROWS
                total += own_gates[token][1]
                tl.store(tile(ring.log_decays, line, head, row, row * 0), total, token < length)
            _store_past(conv, line, v_past, v_channel, length, sizes.V)
        if first == 0:
            lanes = tl.arange(0, sizes.BLOCK_K)
            for token in tl.static_range(TOKENS):
                key_ptrs = tile(ring.keys, line, key_head, (oldest + count + token) % ring.ROWS, lanes)
                tl.store(
                    key_ptrs,
                    narrow(unit_k[token], ring.keys.ptr.dtype.element_ty),
                    (lanes < sizes.K) & (token < length),
                )
            _store_past(conv, line, q_past, q_channel, length, sizes.K)
            _store_past(conv, line, k_past, k_channel, length, sizes.K)
