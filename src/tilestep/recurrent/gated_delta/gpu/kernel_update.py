"""The recurrence one token at a time, with its conv and its norm, in one launch."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.cluster import cluster_arrive, cluster_wait, place_in_cluster
from tilestep._device.indexing import load_index
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_release, pdl_wait, pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, update_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias
from tilestep.recurrent.conv.gpu.kernel_rows import load_history, store_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import (
    is_line,
    load_checkpoint,
    load_gates,
    open_sequence,
    row_of,
    value_column,
)
from tilestep.recurrent.gated_delta.kernel_gates import as_stored, gated_norm, inverse_length

PART_Q, PART_K, PART_V, PART_Z = map(tl.constexpr, range(4))


@triton.jit
def head_inputs(sizes: tl.tuple, head: tl.tensor) -> tuple[tl.tensor, ...]:
    """A value head's q, k, v and z as one vector, with as many lanes for each.

    Returns each lane's part, its column of qkvz, its conv channel and whether it is used. In one vector the threads
    share the conv's work. Given four short ones, the compiler has each thread convolve every value that it needs.
    """
    span: tl.constexpr = max(sizes.BLOCK_K, sizes.BLOCK_V)
    part, lane, key_head = tl.arange(0, 4 * span) // span, tl.arange(0, 4 * span) % span, head // sizes.group
    value_columns = tl.where(part == PART_V, sizes.v_offset, sizes.z_offset) + value_column(sizes, head)
    columns = tl.where(part < PART_V, part * sizes.k_offset + key_head * sizes.key_step, value_columns) + lane
    firsts = tl.where(part < PART_V, part * sizes.key_dim + key_head * sizes.K, 2 * sizes.key_dim + head * sizes.V)
    return part, columns.to(tl.int64), (firsts + lane).to(tl.int64), lane < tl.where(part < PART_V, sizes.K, sizes.V)


@triton.jit
def part_of(vector: tl.tensor, PART: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return tl.gather(vector, PART * (vector.shape[0] // 4) + tl.arange(0, SIZE), 0)


@triton.jit
def store_window(
    conv: tl.tuple,
    line_ptrs: tl.tensor,
    mask: tl.tensor,
    window: tl.tuple,
    token: tl.tensor,
    length: tl.tensor,
    SPECULATIVE: tl.constexpr,
) -> None:
    """Store this token's share of the new conv line."""
    if SPECULATIVE:
        # The line keeps concat(history, x) without its first column. Token t's history starts at column t of that.
        column_ptrs = line_ptrs + tl.cast(token, tl.int64) * conv.column_stride
        first = tl.where(token == 0, 0, conv.width - 2)
        store_rows(column_ptrs, conv.column_stride, window[1:], mask, first, conv.width)
        if conv.width == 1:
            tl.store(column_ptrs - conv.column_stride, window[0], mask=mask & (token > 0))
    else:
        last = mask & (token == length - 1)
        store_rows(line_ptrs, conv.column_stride, window[1:], last, 0, conv.width)


@triton.jit
def folded_tile(pool: tl.tuple, sizes: tl.tuple, STEP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The offsets of one head's state as [runs x V, run / STEP], where a run is 128 bytes of a row, and their mask.

    With K = 128 in fp32, 8 threads then share a row in place of 32, and a sum over it takes 3 shuffles in place of 5.
    A thread also has a quarter as many rows to sum.
    """
    run: tl.constexpr = min(1024 // pool.ptr.dtype.element_ty.primitive_bitwidth, sizes.BLOCK_K)
    places = tl.arange(0, sizes.BLOCK_K // run * sizes.BLOCK_V)[:, None]
    rows, columns = places % sizes.BLOCK_V, places // sizes.BLOCK_V * run + tl.arange(0, max(run // STEP, 1))[None, :]
    offsets = rows.to(tl.int64) * pool.v_stride + columns.to(tl.int64) * pool.k_stride
    return offsets, (rows < sizes.V) & (columns < sizes.K)


@triton.jit
def normalise_keys(inputs: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    parts, part = tl.reshape(inputs, [4, inputs.shape[0] // 4]), tl.arange(0, 4)
    scale = inverse_length(tl.sum(parts * parts, 1)) * tl.where(part == PART_Q, sizes.K**-0.5, 1.0)
    return tl.reshape(parts * tl.where(part < PART_V, scale, 1.0)[:, None], inputs.shape)


@triton.jit
def _step(
    folded: tl.tensor, inputs: tl.tensor, beta: tl.tensor, decay: tl.tensor, sizes: tl.tuple
) -> tuple[tl.tensor, ...]:
    """One token's output before its norm, and the new state."""
    run: tl.constexpr = folded.shape[1]
    state = tl.reshape(folded, [sizes.BLOCK_K // run, sizes.BLOCK_V, run]) * decay
    k = tl.reshape(part_of(inputs, PART_K, sizes.BLOCK_K), [state.shape[0], 1, run])
    written = beta * (part_of(inputs, PART_V, sizes.BLOCK_V) - tl.sum(tl.sum(state * k, 0), 1))
    state = tl.fma(tl.broadcast_to(written[None, :, None], state.shape), tl.broadcast_to(k, state.shape), state)
    q = tl.reshape(part_of(inputs, PART_Q, sizes.BLOCK_K), k.shape)
    return tl.sum(tl.sum(state * q, 0), 1), tl.reshape(state, folded.shape)


@triton.jit
def store_head(out: tl.tuple, sizes: tl.tuple, head: tl.tensor, row: tl.tensor, found: tl.tensor, y: tl.tensor) -> None:
    lanes = tl.arange(0, sizes.BLOCK_V)
    ptrs = out.ptr + row * out.row_stride + (head * sizes.V + lanes).to(tl.int64) * out.column_stride
    tl.store(ptrs, narrow(y, out.ptr.dtype.element_ty), mask=(lanes < sizes.V) & found)


@triton.jit
def _draft_line(
    batch: tl.tuple, drafts: tl.tuple, sequence: tl.tensor, column: tl.tensor, live: tl.tensor
) -> tl.tensor:
    column_ptr = batch.state_indices.ptr + tl.cast(column, tl.int64) * drafts.column_stride
    return load_index(column_ptr, sequence, batch.state_indices.stride, live, -1)


@triton.jit
def prefetch_states(
    sizes: tl.tuple,
    conv: tl.tuple,
    pool: tl.tuple,
    batch: tl.tuple,
    drafts: tl.tuple,
    sequence: tl.tensor,
    first_head: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Have L2 fetch what the program will read. The indices may not be written yet, and a wrong line does no harm."""
    listed, lines = (sequence >= 0) & (sequence < batch.num_seqs), batch.state_indices
    line = load_index(lines.ptr, sequence, lines.stride, listed, -1, True)
    source = line
    if drafts is not None:
        accepted = load_index(drafts.accepted.ptr, sequence, drafts.accepted.stride, listed, 1, True)
        column = tl.minimum(tl.maximum(accepted, 1), drafts.num_columns) - 1
        source = load_index(lines.ptr + column * drafts.column_stride, sequence, lines.stride, listed, -1, True)
    offsets, mask = folded_tile(pool, sizes, 128)
    for member in range(HEADS):
        head_ptr = pool.ptr + source * pool.line_stride + (first_head + member).to(tl.int64) * pool.head_stride
        prefetch(head_ptr + offsets, mask & is_line(batch, source))
        part, _, channels, used = head_inputs(sizes, first_head + member)
        some = used & (part != PART_Z) & (channels % 16 == 0) & is_line(batch, line)
        prefetch(conv.weight_ptr + channels * conv.weight_stride, some)
        for past in tl.static_range(conv.width - 1):
            prefetch(
                conv.pool_ptr + line * conv.line_stride + channels * conv.channel_stride + past * conv.column_stride,
                some,
            )


@triton.jit
def load_token(
    qkvz: tl.tuple,
    batch: tl.tuple,
    gates: tl.tuple,
    sizes: tl.tuple,
    head: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A packed token's row and whether it has one, and the head's inputs, beta and log decay."""
    row, found = row_of(batch, token, wanted)
    _, columns, _, used = head_inputs(sizes, head)
    x = tl.load(qkvz.ptr + row * qkvz.row_stride + columns * qkvz.column_stride, mask=used & found, other=0.0)
    beta, log_decay = load_gates(gates, sizes, head, row, found, PTX)
    return row, found, x, beta, log_decay


@triton.jit
def load_head(
    sizes: tl.tuple,
    conv: tl.tuple,
    pool: tl.tuple,
    history_ptr: tl.tensor,
    source: tl.tensor,
    resumes: tl.tensor,
    head: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A value head's conv history, taps and bias, and its state."""
    part, _, channels, used = head_inputs(sizes, head)
    filtered = used & (part != PART_Z)
    offsets, mask = folded_tile(pool, sizes, 1)
    state_ptr = pool.ptr + head.to(tl.int64) * pool.head_stride + source * pool.line_stride
    history_ptrs = history_ptr + channels * conv.channel_stride
    history = load_history(history_ptrs, conv.column_stride, filtered & resumes, conv.width - 1)
    taps = load_history(conv.weight_ptr + channels * conv.weight_stride, conv.tap_stride, filtered, conv.width)
    bias = fetch_bias(conv, channels, filtered).to(tl.float32)
    return history, taps, bias, tl.load(state_ptr + offsets, mask=mask & resumes, other=0.0)


@triton.jit
def delta_update(
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    conv: tl.tuple,
    gates: tl.tuple,
    norm: tl.tuple,
    pool: tl.tuple,
    batch: tl.tuple,
    has_initial: tl.tuple,
    drafts: tl.tuple,
    checkpoints: tl.tuple,
    max_query_len: tl.int32,
    PREFETCH: tl.constexpr,
    CLUSTER: tl.constexpr,
    IN_PREFILL: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Run the conv, the recurrence and the norm. A cluster owns one key head of one sequence, and its conv state.

    With 16 key heads and 32 value heads, cluster 17 has key head 1 of sequence 1, and so value heads 2 and 3. With
    CLUSTER = 2 each has a program, and with CLUSTER = 1 one program takes them in turn. A value head goes through all
    of the sequence's tokens with its whole state in registers. Both convolve q and k, and the last one stores their
    history, once the other has read it. What passes from one token to the next is rounded as the pools would round it,
    so a step of several tokens has the bits of as many steps of one.

    IN_PREFILL, it takes only the one-token sequences. The scan before it never touches those, so the two run side by
    side. One program waits for the scan, so that this kernel's end means the end of both.
    """
    heads: tl.constexpr = sizes.group // CLUSTER
    cluster, rank = place_in_cluster(CLUSTER, PTX)
    first_head, number = cluster % sizes.k_heads * sizes.group + rank * heads, cluster // sizes.k_heads
    if IN_PREFILL:
        pdl_release(PDL)
        if tl.program_id(0) == 0:  # This program has the tokens before the first sequence, and there are seldom any.
            pdl_wait(PDL)
    else:
        if PREFETCH:
            sequence = number - (batch.starts.ptr is not None)
            prefetch_states(sizes, conv, pool, batch, drafts, sequence, first_head, heads)
        pdl_wait_then_release(PDL)
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, max_query_len
    )
    if IN_PREFILL:
        if length != 1:
            return
        length = tl.full([], 1, tl.int32)
    line, live, resumes = open_sequence(batch, has_initial, sequence, start, valid, not IN_PREFILL)
    if IN_PREFILL:
        checkpoint, checkpoint_line = load_checkpoint(batch, checkpoints, sequence, length)
    source, first_column = line, tl.full([], 0, tl.int64)
    if drafts is not None:
        column = history_column(
            drafts.accepted.ptr, drafts.accepted.stride, sequence, batch.num_seqs, drafts.num_columns
        )
        source = _draft_line(batch, drafts, sequence, column, live)
        live &= is_line(batch, source)
        first_column = tl.minimum(column, drafts.max_conv_accepted - 1)
    if not live:
        for token in range(length):
            row, found = row_of(batch, start + token, token < length)
            for member in range(heads):
                store_head(out, sizes, first_head + member, row, found, tl.zeros([sizes.BLOCK_V], tl.float32))
        return

    offsets, mask = folded_tile(pool, sizes, 1)
    lanes = tl.arange(0, sizes.BLOCK_V)
    norm_weight = tl.load(norm.weight.ptr + lanes.to(tl.int64) * norm.weight.stride, mask=lanes < sizes.V)
    history_ptr = conv.pool_ptr + line * conv.line_stride + first_column * conv.column_stride
    for member in range(heads):
        head = first_head + member
        history, taps, bias, stored = load_head(sizes, conv, pool, history_ptr, source, resumes, head)
        ahead = load_token(qkvz, batch, gates, sizes, head, start, live, PTX)
        state, head_ptr = stored.to(tl.float32), pool.ptr + head.to(tl.int64) * pool.head_stride
        part, _, channels, used = head_inputs(sizes, head)
        filtered = used & (part != PART_Z)
        owned = filtered & ((part == PART_V) | (head % sizes.group == sizes.group - 1))
        line_ptrs = conv.pool_ptr + line * conv.line_stride + channels * conv.channel_stride
        for token in range(length):
            row, found, loaded, beta, log_decay = ahead
            ahead = load_token(qkvz, batch, gates, sizes, head, start + token + 1, token + 1 < length, PTX)
            x = loaded.to(tl.float32)
            inputs = tl.where(filtered, apply_filter(conv, history + (x,), taps, bias, PTX), x)
            window = history + (x if loaded.dtype == conv.pool_ptr.dtype.element_ty else as_stored(x, conv.pool_ptr),)
            o, state = _step(state, normalise_keys(inputs, sizes), beta, tl.exp(log_decay), sizes)
            # Every thread must have read the old states before another overwrites them.
            tl.debug_barrier()
            if token == 0:
                cluster_arrive(CLUSTER, PTX)
            target, stores = line, token == length - 1
            if drafts is not None:
                target = _draft_line(batch, drafts, sequence, token, live)
                stores = is_line(batch, target)
            if stores:
                tl.store(head_ptr + target * pool.line_stride + offsets, narrow(state, pool.ptr.dtype.element_ty), mask)
            if IN_PREFILL:
                if checkpoint > 0:
                    copy_ptr = head_ptr + checkpoint_line * pool.line_stride
                    tl.store(copy_ptr + offsets, narrow(state, pool.ptr.dtype.element_ty), mask)
                    copy_ptrs = line_ptrs + (checkpoint_line - line) * conv.line_stride
                    store_window(conv, copy_ptrs, owned, window, token, length, False)
            state = as_stored(state, pool.ptr)
            z = part_of(inputs, PART_Z, sizes.BLOCK_V)
            y = gated_norm(o, z, norm_weight, norm.eps, sizes.V, norm.silu_gate, PTX)
            store_head(out, sizes, head, row, found, y)
            if token == 0:
                cluster_wait(CLUSTER, PTX)
            store_window(conv, line_ptrs, owned, window, token, length, drafts is not None)
            history = window[1:]
