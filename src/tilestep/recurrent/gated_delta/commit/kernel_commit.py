"""The commit's one kernel, for GPUs and for Ascend. Every mask is an upper bound, as Ascend's compiler needs."""

import triton
import triton.language as tl

from tilestep._device.indexing import grid_stride_range, load_index
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, load_state_index


@triton.jit
def delta_commit(
    conv_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    jobs: tl.int32,
    num_seqs: tl.int32,
    num_columns: tl.int64,
    max_conv_accepted: tl.int64,
    num_lines: tl.int64,
    null_block_id: tl.int32,
    state_indices_stride: tl.int64,
    indices_column_stride: tl.int64,
    accepted_stride: tl.int64,
    CONV_LINE_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    POOL_LINE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    STATE_LEN: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICE_V: tl.constexpr,
    CONV_JOBS: tl.constexpr,
    HEAD_JOBS: tl.constexpr,
    SEQUENCE_JOBS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Move the accepted states. A sequence has CONV_JOBS jobs of BLOCK_D channels, and the rest copy SLICE_V rows.

    With lines [4, 5, 6], 3 tokens accepted and STATE_LEN = 3, line 6's state is copied to line 4, and columns 2, 3 and
    4 of conv line 4 move to 0, 1 and 2. With 1 token accepted, both are in place already.
    """
    pdl_wait_then_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        sequence, part = tl.cast(job // SEQUENCE_JOBS, tl.int32), tl.cast(job % SEQUENCE_JOBS, tl.int32)
        line, live, _ = load_state_index(
            state_indices_ptr, state_indices_stride, None, 0, sequence, num_seqs, num_lines, -1, null_block_id, True
        )
        column = history_column(accepted_ptr, accepted_stride, sequence, num_seqs, num_columns)
        source = load_index(
            state_indices_ptr + column * indices_column_stride, sequence, state_indices_stride, live, -1
        )
        moves = (column > 0) & (source >= 0) & (source < num_lines) & (source != null_block_id)
        if moves & (part < CONV_JOBS):
            channels, shift = tl.arange(0, BLOCK_D), tl.minimum(column, max_conv_accepted - 1)
            inside = channels < DIM - part * BLOCK_D
            block_ptr = conv_ptr + line * CONV_LINE_STRIDE + part.to(tl.int64) * BLOCK_D * CHANNEL_STRIDE
            for past in tl.static_range(STATE_LEN):
                column_ptr = block_ptr + tl.full([], past, tl.int64) * COLUMN_STRIDE
                inputs = tl.load(column_ptr + shift * COLUMN_STRIDE + channels.to(tl.int64) * CHANNEL_STRIDE, inside)
                tl.debug_barrier()  # Every thread must have read a column before another overwrites it.
                tl.store(column_ptr + channels.to(tl.int64) * CHANNEL_STRIDE, inputs, inside)
        if moves & (part >= CONV_JOBS):
            head, first_row = (part - CONV_JOBS) // HEAD_JOBS, (part - CONV_JOBS) % HEAD_JOBS * SLICE_V
            corner_ptr = pool_ptr + head.to(tl.int64) * HEAD_STRIDE + first_row.to(tl.int64) * V_STRIDE
            rows, lanes = tl.arange(0, SLICE_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
            offsets = rows.to(tl.int64) * V_STRIDE + lanes.to(tl.int64) * K_STRIDE
            mask = (rows < V - first_row) & (lanes < K)
            state = tl.load(corner_ptr + source * POOL_LINE_STRIDE + offsets, mask)
            tl.store(corner_ptr + line * POOL_LINE_STRIDE + offsets, state, mask)
