"""The part of a verify step that needs no state. Each token is a vector of its own, with a lane for each thread.

With S as the state before the step, each token's update and output are affine in S: u = base + S a, and likewise o.
For the first token, a = -beta decay k and base = beta v. Later ones also take in the earlier tokens' a and base, by the
products of their keys. Once those are worked out, S has only to be multiplied by a few vectors.
"""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias, unzip, zip_columns
from tilestep.recurrent.conv.gpu.kernel_rows import load_history, store_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import load_gates, row_of, value_column
from tilestep.recurrent.gated_delta.kernel_gates import as_stored, inverse_length
from tilestep.recurrent.gated_delta.ring.kernel_ring import corner, tile


@triton.jit
def token_rows(batch: tl.tuple, start: tl.tensor, length: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    rows: tl.tuple = ()
    for token in tl.static_range(TOKENS):
        rows += (row_of(batch, start + token, token < length),)
    return rows


@triton.jit
def _load_filter(
    conv: tl.tuple,
    history_ptr: tl.tensor,
    column: tl.tensor,
    channel: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    COPIES: tl.constexpr,
) -> tl.tuple:
    """For one head's q, k or v: its columns of qkvz, its conv channels, the lanes in use, and what the conv needs.

    A vector has COPIES of the head. If it had fewer lanes than there are threads, Triton would not keep its layout.
    """
    lanes = tl.arange(0, COPIES * BLOCK) % BLOCK
    used, channels, columns = lanes < SIZE, (channel + lanes).to(tl.int64), (column + lanes).to(tl.int64)
    past = load_history(history_ptr + channels * conv.channel_stride, conv.column_stride, used, conv.width - 1)
    taps = load_history(conv.weight_ptr + channels * conv.weight_stride, conv.tap_stride, used, conv.width)
    return columns, channels, used, past, taps, tl.where(used, fetch_bias(conv, channels, used).to(tl.float32), 0.0)


@triton.jit
def key_filters(
    conv: tl.tuple, sizes: tl.tuple, history_ptr: tl.tensor, key_head: tl.tensor, COPIES: tl.constexpr
) -> tl.tuple:
    column, channel = key_head * sizes.key_step, key_head * sizes.K
    return (
        _load_filter(conv, history_ptr, column, channel, sizes.K, sizes.BLOCK_K, COPIES),
        _load_filter(
            conv, history_ptr, column + sizes.k_offset, channel + sizes.key_dim, sizes.K, sizes.BLOCK_K, COPIES
        ),
    )


@triton.jit
def value_filter(
    conv: tl.tuple, sizes: tl.tuple, history_ptr: tl.tensor, head: tl.tensor, COPIES: tl.constexpr
) -> tl.tuple:
    column, channel = sizes.v_offset + value_column(sizes, head), 2 * sizes.key_dim + head * sizes.V
    return _load_filter(conv, history_ptr, column, channel, sizes.V, sizes.BLOCK_V, COPIES)


@triton.jit
def convolve(qkvz: tl.tuple, conv: tl.tuple, loaded: tl.tuple, rows: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """Each token's result, and what `store_past` takes."""
    columns, channels, used, past, taps, bias = loaded
    results: tl.tuple = ()
    for token in tl.static_range(len(rows)):
        row, found = rows[token]
        x = tl.load(qkvz.ptr + row * qkvz.row_stride + columns * qkvz.column_stride, used & found, 0.0).to(tl.float32)
        results += (apply_filter(conv, past[token:] + (x,), taps, bias, PTX),)
        past += (x if qkvz.ptr.dtype == conv.pool_ptr.dtype else as_stored(x, conv.pool_ptr),)
    return results, (channels, used, past)


@triton.jit
def store_past(conv: tl.tuple, line: tl.tensor, inputs: tl.tuple, length: tl.tensor) -> None:
    """The line keeps concat(history, x) without its first column, as after a verify step of `delta_update`."""
    channels, used, past = inputs
    ptrs = conv.pool_ptr + line * conv.line_stride + channels * conv.channel_stride
    store_rows(ptrs, conv.column_stride, past[1:], used, 0, conv.width - 2 + length)


@triton.jit
def token_gates(gates: tl.tuple, sizes: tl.tuple, head: tl.tensor, rows: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    each: tl.tuple = ()
    for token in tl.static_range(len(rows)):
        each += (load_gates(gates, sizes, head, rows[token][0], rows[token][1], PTX),)
    return each


@triton.jit
def decay_so_far(ring: tl.tuple, place: tl.tuple, length: tl.tensor) -> tl.tensor:
    """The sum of the log decays that the step's tokens add to. After a fold, the sums start again."""
    line, head, oldest, count = place
    latest = ((oldest + count - 1) % ring.ROWS).to(tl.int64) * ring.log_decays.v_stride
    return tl.load(corner(ring.log_decays, line, head) + latest, (count > 0) & (count + length <= ring.WINDOW), 0.0)


@triton.jit
def append_decays(ring: tl.tuple, place: tl.tuple, total: tl.tensor, gates: tl.tuple, length: tl.tensor) -> None:
    line, head, oldest, count = place
    for token in tl.static_range(len(gates)):
        row = (oldest + count + token) % ring.ROWS
        total += gates[token][1]
        tl.store(tile(ring.log_decays, line, head, row, row * 0), total, token < length)


@triton.jit
def append_keys(ring: tl.tuple, sizes: tl.tuple, place: tl.tuple, keys: tl.tuple, length: tl.tensor) -> None:
    line, head, oldest, count = place
    lanes = tl.arange(0, keys[0].shape[0])
    for token in tl.static_range(len(keys)):
        ptrs = tile(ring.keys, line, head // sizes.group, (oldest + count + token) % ring.ROWS, lanes)
        tl.store(ptrs, narrow(keys[token], ring.keys.ptr.dtype.element_ty), (lanes < sizes.K) & (token < length))


@triton.jit
def _sum_each(vectors: tl.tuple, LANES: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """The sum of each vector's first LANES, in one exchange among the warps. COUNT is a power of two that holds all."""
    columns: tl.tuple = ()
    for i in tl.static_range(COUNT):
        column = vectors[i] if i < len(vectors) else tl.zeros_like(vectors[0])
        columns += (
            column if column.shape[0] == LANES else tl.where(tl.arange(0, column.shape[0]) < LANES, column, 0.0),
        )
    stacked = tl.reshape(zip_columns(columns, 0, 1, COUNT), [vectors[0].shape[0], COUNT])
    return unzip(tl.sum(stacked, 0, keep_dims=True))


@triton.jit
def normalise(q: tl.tuple, k: tl.tuple, sizes: tl.tuple, SUMS: tl.constexpr) -> tuple[tl.tuple, ...]:
    """The unit queries and keys. Then for each token t and each s <= t, the pair k_s . k_t and k_s . q_t."""
    products: tl.tuple = ()
    for t in tl.static_range(len(q)):  # Token t's products start at t (t + 2).
        products += (q[t] * q[t],)
        for s in tl.static_range(t + 1):
            products += (k[s] * k[t], k[s] * q[t])
    sums = _sum_each(products, sizes.BLOCK_K, SUMS)
    unit_q: tl.tuple = ()
    unit_k: tl.tuple = ()
    scales: tl.tuple = ()
    pairs: tl.tuple = ()
    for t in tl.static_range(len(q)):
        q_scale = inverse_length(sums[t * (t + 2)]) * sizes.K**-0.5
        scales += (inverse_length(sums[t * (t + 4) + 1]),)
        unit_q += (q[t] * q_scale,)
        unit_k += (k[t] * scales[t],)
        for s in tl.static_range(t + 1):
            with_k, with_q = sums[t * (t + 2) + 2 * s + 1], sums[t * (t + 2) + 2 * s + 2]
            pairs += ((with_k * scales[s] * scales[t], with_q * scales[s] * q_scale),)
    return unit_q, unit_k, pairs


@triton.jit
def solve(q: tl.tuple, k: tl.tuple, pairs: tl.tuple, v: tl.tuple, gates: tl.tuple) -> tl.tuple:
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
