"""The prefill's third launch, and its only serial one: a state goes through its sequence's chunks in registers."""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.gated_delta.gpu.kernel_solve import CHUNK_DECAY, NUM_SCALES
from tilestep.recurrent.gated_delta.gpu.kernel_steps import (
    chunked_bounds,
    load_checkpoint,
    matmul,
    open_sequence,
    state_tile,
    token_tile,
)


@triton.jit
def _chunk(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sizes: tl.tuple,
    num_tokens: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    state: tl.tensor,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Store the outputs of up to `count` tokens from `first`, and return the state after them."""
    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    tokens = tl.arange(0, CHUNK)
    inside = tokens < count
    row_ptr = mixed_ptr + first * sizes.conv_dim
    q_ptrs, key_mask = token_tile(
        row_ptr + head // sizes.group * sizes.K, sizes.conv_dim, sizes.K, CHUNK, sizes.BLOCK_K
    )
    v_ptr = row_ptr + 2 * sizes.key_dim + head * sizes.V + first_row
    v_ptrs, value_mask = token_tile(v_ptr, sizes.conv_dim, sizes.V - first_row, CHUNK, state.shape[0])
    square_ptrs, _ = token_tile(squares_ptr + (head * num_tokens + first) * (2 * CHUNK), 2 * CHUNK, CHUNK, CHUNK, CHUNK)
    scale_ptr = scales_ptr + (head * num_tokens + first) * NUM_SCALES
    q = tl.load(q_ptrs, mask=key_mask & inside[:, None], other=0.0)
    k = tl.load(q_ptrs + sizes.key_dim, mask=key_mask & inside[:, None], other=0.0)
    v = tl.load(v_ptrs, mask=value_mask & inside[:, None], other=0.0)
    inverse = tl.load(square_ptrs, mask=inside[:, None], other=0.0)
    attention = tl.load(square_ptrs + CHUNK, mask=inside[:, None], other=0.0)
    # One tile of scales is one load for a thread. Of three vectors, it would load each value that it needs.
    scales = tl.load(token_tile(scale_ptr, NUM_SCALES, NUM_SCALES, CHUNK, NUM_SCALES)[0], inside[:, None], 0.0)
    even, odd = tl.split(tl.reshape(scales, [CHUNK, 2, 2]))
    read_scale, write_scale = tl.split(even)
    query_scale, _ = tl.split(odd)
    decay = tl.load(scale_ptr + CHUNK_DECAY)

    old = narrow(state, dtype)
    recalled = narrow(matmul(old, tl.trans(k), None, PTX) * read_scale[None, :], dtype)
    # v has a matmul of its own. So it goes from memory to the matrix unit, and takes no registers on its way.
    u = matmul(recalled, tl.trans(inverse), matmul(tl.trans(v), tl.trans(inverse), None, PTX), PTX)
    written, u = narrow(u * write_scale[None, :], dtype), narrow(u, dtype)
    o = matmul(u, tl.trans(attention), matmul(old, tl.trans(q), None, PTX) * query_scale[None, :], PTX)
    # With v's own pointers, the compiler would keep those of every chunk in flight in registers.
    rows = tl.arange(0, state.shape[0])[:, None]
    stores = (first_row + rows < sizes.V) & inside[None, :]
    tl.store(v_ptr + (rows + tokens[None, :] * sizes.conv_dim), narrow(o, dtype), mask=stores)
    return matmul(written, k, state * decay, PTX)


@triton.jit
def delta_scan(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sizes: tl.tuple,
    pool: tl.tuple,
    batch: tl.tuple,
    has_initial: tl.tuple,
    checkpoints: tl.tuple,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Replace v in `mixed` with the outputs before their norm. `kernel_solve.py` has the equations.

    A program takes ROWS rows of one head's [V, K] state. With 32 heads, V = 128 and ROWS = 64, programs 0 to 63 take
    the last sequence and programs 64 to 127 the one before it: engines put their prefills after their decodes.

    Every tile here is [ROWS, tokens] or [ROWS, K]. So each matmul's result is the next one's left operand, and stays
    in registers. With 16-bit inputs the operands are bf16, since a state can exceed fp16's range.
    """
    pdl_wait_then_release(PDL)
    slices: tl.constexpr = (sizes.V + ROWS - 1) // ROWS
    first_row, head = tl.program_id(0) % slices * ROWS, tl.program_id(0) // slices % sizes.v_heads
    sequence = batch.num_seqs - 1 - tl.program_id(0) // (slices * sizes.v_heads)
    start, length, valid = chunked_bounds(batch, sequence + 1)
    line, live, resumes = open_sequence(batch, has_initial, sequence, start, valid, False)
    if not live:
        return

    offsets, mask = state_tile(pool, sizes, head, first_row, ROWS)
    state = tl.load(pool.ptr + line * pool.line_stride + offsets, mask=mask & resumes, other=0.0).to(tl.float32)
    checkpoint, checkpoint_line = load_checkpoint(batch, checkpoints, sequence, length)
    num_tokens = tl.cast(batch.num_tokens, tl.int64)
    # Span 0 ends at the checkpoint, if there is one. A store inside the loop over chunks would cost it registers.
    for span in range(tl.where(checkpoint > 0, 0, 1), 2):
        begin, end = tl.where(span == 0, 0, checkpoint), tl.where(span == 0, checkpoint, length)
        for offset in tl.range(begin, end, CHUNK, num_stages=STAGES):
            state = _chunk(
                mixed_ptr, squares_ptr, scales_ptr, sizes, num_tokens, head, first_row, (start + offset).to(tl.int64),
                length - offset, state, CHUNK, PTX,
            )  # fmt: skip
        line_ptr = pool.ptr + tl.where(span == 0, checkpoint_line, line) * pool.line_stride
        tl.store(line_ptr + offsets, narrow(state, pool.ptr.dtype.element_ty), mask=mask)
