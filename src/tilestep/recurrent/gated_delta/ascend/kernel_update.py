"""The delta rule's update for Ascend: a gather, then the conv's own kernel, then the recurrence and the norm.

`mixed` is fp32 scratch, [tokens, q|k|v], in packed order. Every mask is an upper bound, as Ascend's compiler needs.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import grid_stride_range, load_index
from tilestep._device.math import narrow, sigmoid
from tilestep.recurrent.common.kernel_batch import history_column, load_state_index, update_bounds
from tilestep.recurrent.conv.ascend.kernel_tiles import load_vector, store_vector, tile_at
from tilestep.recurrent.gated_delta.kernel_gates import as_stored, gated_norm, inverse_length, log_decay_of


@triton.jit
def _row_of(rows_ptr: tl.tensor, stride: tl.tensor, token: tl.tensor, num_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """A packed token's row, or 0 if it has none, and whether it has one."""
    row = tl.cast(token, tl.int64)
    if rows_ptr is not None:
        row = tl.load(rows_ptr + row * stride).to(tl.int64)
    found = (row >= 0) & (row < num_rows)
    return tl.where(found, row, 0), found


@triton.jit
def ascend_delta_gather(
    qkvz_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_rows: tl.int32,
    max_query_len: tl.int32,
    num_columns: tl.int64,
    num_lines: tl.int64,
    null_block_id: tl.int32,
    qkvz_row_stride: tl.int64,
    qkvz_column_stride: tl.int64,
    starts_stride: tl.int64,
    state_indices_stride: tl.int64,
    indices_column_stride: tl.int64,
    accepted_stride: tl.int64,
    rows_stride: tl.int64,
    K_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_OFFSET: tl.constexpr,
    V_OFFSET: tl.constexpr,
    KEY_STEP: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Copy each live sequence's q, k and v into `mixed`. A job is one key head of one sequence.

    `plan` is int64 [3, sequences]. It gets each sequence's line, which is -1 for padding, the line that its state
    starts from, and its accepted count. With lines [[4, 5, 6]] and 9 accepted, that is 4, 6 and 3.
    """
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        key_head = tl.cast(job % K_HEADS, tl.int64)
        number = tl.cast(job // K_HEADS, tl.int32) + (0 if starts_ptr is None else 1)
        sequence, start, length, valid = update_bounds(
            starts_ptr, starts_stride, number, num_seqs, num_tokens, max_query_len
        )
        line, live, _ = load_state_index(
            state_indices_ptr, state_indices_stride, None, 0, sequence, num_seqs, num_lines, -1, null_block_id, True
        )
        column = history_column(accepted_ptr, accepted_stride, sequence, num_seqs, num_columns)
        source = load_index(
            state_indices_ptr + column * indices_column_stride, sequence, state_indices_stride, live, -1
        )
        live = valid & (source >= 0) & (source < num_lines) & (source != null_block_id)
        if live:
            live = _row_of(rows_ptr, rows_stride, start, num_rows)[1]
        if key_head == 0:
            tl.store(plan_ptr + sequence, tl.where(live, line, -1))
            tl.store(plan_ptr + num_seqs + sequence, source)
            tl.store(plan_ptr + num_seqs + num_seqs + sequence, column + 1)
        for token in range(start, start + tl.where(live, length, 0)):
            row, found = _row_of(rows_ptr, rows_stride, token, num_rows)
            row_ptr = qkvz_ptr + row * qkvz_row_stride
            packed_ptr = mixed_ptr + tl.cast(token, tl.int64) * (K_HEADS * (2 * K + GROUP * V))
            for part in tl.static_range(2):
                key_ptr = row_ptr + (part * K_OFFSET + key_head * KEY_STEP) * qkvz_column_stride
                key = load_vector(key_ptr, qkvz_column_stride, tl.where(found, K, 0), BLOCK_K)
                store_vector(packed_ptr + (part * K_HEADS + key_head) * K, 1, K, key)
            for member in range(GROUP):
                value_ptr = row_ptr + (V_OFFSET + key_head * VALUE_STEP + member * V) * qkvz_column_stride
                value = load_vector(value_ptr, qkvz_column_stride, tl.where(found, V, 0), BLOCK_V)
                store_vector(packed_ptr + 2 * K_HEADS * K + (key_head * GROUP + member) * V, 1, V, value)


@triton.jit
def _load_unit(ptr: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    vector = load_vector(ptr, 1, K, BLOCK_K)
    return vector * inverse_length(tl.sum(vector * vector, 0, keep_dims=True))


@triton.jit
def ascend_delta_update(
    qkvz_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    out_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    has_initial_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_rows: tl.int32,
    max_query_len: tl.int32,
    num_lines: tl.int64,
    null_block_id: tl.int32,
    qkvz_row_stride: tl.int64,
    qkvz_column_stride: tl.int64,
    ba_row_stride: tl.int64,
    ba_column_stride: tl.int64,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    starts_stride: tl.int64,
    state_indices_stride: tl.int64,
    indices_column_stride: tl.int64,
    has_initial_stride: tl.int64,
    rows_stride: tl.int64,
    POOL_LINE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    A_LOG_STRIDE: tl.constexpr,
    DT_BIAS_STRIDE: tl.constexpr,
    NORM_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    Z_OFFSET: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    A_OFFSET: tl.constexpr,
    GATE_STEP: tl.constexpr,
    MAX_BETA: tl.constexpr,
    EPS: tl.constexpr,
    SILU_GATE: tl.constexpr,
    SPECULATIVE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SLICE_V: tl.constexpr,
) -> None:
    """Run the recurrence and the norm. A job is one value head of one sequence, whose state does not fit on chip.

    With V = 128 and SLICE_V = 32, it takes four slices of the state in turn through all the tokens. Each replaces its
    share of v in `mixed` with the outputs. Then it normalises each token's head, or writes zeros for padding.
    """
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        head = tl.cast(job % (K_HEADS * GROUP), tl.int64)
        key_head, member = head // GROUP, head % GROUP
        number = tl.cast(job // (K_HEADS * GROUP), tl.int32)
        sequence, start, length, _ = update_bounds(
            starts_ptr, starts_stride, number, num_seqs, num_tokens, max_query_len
        )
        line, live, resumes = load_state_index(
            plan_ptr, 1, has_initial_ptr, has_initial_stride, sequence, num_seqs, num_lines, -1, null_block_id, True
        )
        source = load_index(plan_ptr + num_seqs, sequence, 1, live, 0)
        a_log = load_vector(a_log_ptr + head * A_LOG_STRIDE, 1, 1, 8)
        dt_bias = load_vector(dt_bias_ptr + head * DT_BIAS_STRIDE, 1, 1, 8)
        is_first = tl.arange(0, 8) == 0  # The gates are one number each, but Ascend has exp and log only for vectors.
        for first_row in range(0, tl.where(live, V, 0), SLICE_V):
            head_ptr = pool_ptr + head * HEAD_STRIDE
            ptrs, mask = tile_at(
                head_ptr + source * POOL_LINE_STRIDE, V_STRIDE, K_STRIDE, first_row, tl.where(resumes, V, first_row), K,
                SLICE_V, BLOCK_K,
            )  # fmt: skip
            state = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
            tl.debug_barrier()
            for token in range(length):
                row, found = _row_of(rows_ptr, rows_stride, start + token, num_rows)
                b_ptr = ba_ptr + row * ba_row_stride + (key_head * GATE_STEP + member) * ba_column_stride
                b = load_vector(b_ptr, 1, found.to(tl.int32), 8)
                a = load_vector(b_ptr + A_OFFSET * ba_column_stride, 1, found.to(tl.int32), 8)
                beta = tl.sum(tl.where(is_first, sigmoid(b, False) * MAX_BETA, 0.0))
                decay = tl.sum(tl.where(is_first, tl.exp(log_decay_of(a, a_log, dt_bias)), 0.0))
                packed_ptr = mixed_ptr + tl.cast(start + token, tl.int64) * (K_HEADS * (2 * K + GROUP * V))
                q = _load_unit(packed_ptr + key_head * K, K, BLOCK_K) * K**-0.5
                k = _load_unit(packed_ptr + (K_HEADS + key_head) * K, K, BLOCK_K)
                v_ptr = packed_ptr + 2 * K_HEADS * K + head * V + first_row
                v = load_vector(v_ptr, 1, V - first_row, SLICE_V)
                state *= decay
                state += (beta * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
                tl.debug_barrier()
                store_vector(v_ptr, 1, V - first_row, tl.sum(state * q[None, :], 1))
                target, stores = line, token == length - 1
                if SPECULATIVE:
                    column_ptr = state_indices_ptr + tl.cast(token, tl.int64) * indices_column_stride
                    target = load_index(column_ptr, sequence, state_indices_stride, live, -1)
                    stores = (target >= 0) & (target < num_lines) & (target != null_block_id)
                if stores:
                    new_ptrs, new_mask = tile_at(
                        head_ptr + target * POOL_LINE_STRIDE, V_STRIDE, K_STRIDE, first_row, V, K, SLICE_V, BLOCK_K
                    )
                    tl.store(new_ptrs, narrow(state, pool_ptr.dtype.element_ty), mask=new_mask)
                state = as_stored(state, pool_ptr)
        tl.debug_barrier()
        for token in range(start, start + length):
            row, found = _row_of(rows_ptr, rows_stride, token, num_rows)
            y = tl.zeros([BLOCK_V], tl.float32)
            if live & found:
                packed_ptr = mixed_ptr + tl.cast(token, tl.int64) * (K_HEADS * (2 * K + GROUP * V))
                o = load_vector(packed_ptr + 2 * K_HEADS * K + head * V, 1, V, BLOCK_V)
                z_column = Z_OFFSET + key_head * VALUE_STEP + member * V
                z_ptr = qkvz_ptr + row * qkvz_row_stride + z_column * qkvz_column_stride
                z = load_vector(z_ptr, qkvz_column_stride, V, BLOCK_V)
                y = gated_norm(o, z, load_vector(norm_weight_ptr, NORM_STRIDE, V, BLOCK_V), EPS, V, SILU_GATE, False)
            y_ptr = out_ptr + row * out_row_stride + head * V * out_column_stride
            store_vector(y_ptr, out_column_stride, tl.where(found, V, 0), narrow(y, out_ptr.dtype.element_ty))
