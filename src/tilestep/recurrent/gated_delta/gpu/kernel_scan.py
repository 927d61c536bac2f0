"""The prefill's third launch, and its only serial one: a state goes through its sequence's chunks in registers."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.gated_delta.gpu.kernel_norm import head_rows, load_gate, store_normed
from tilestep.recurrent.gated_delta.gpu.kernel_solve import CHUNK_DECAY, NUM_SCALES
from tilestep.recurrent.gated_delta.gpu.kernel_steps import (
    chunked_bounds,
    load_checkpoint,
    matmul,
    open_sequence,
    square_tile,
    state_tile,
    token_tile,
    value_column,
)


@triton.jit
def _load_scales(scale_ptr: tl.tensor, inside: tl.tensor, PAIR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Two of each token's four scales. A thread needs those of 16 tokens, so each pair is loaded only when it is due.

    They come as part of a tile, which is one load for a thread. Of a vector, it would load each value that it needs.
    """
    ptrs, _ = token_tile(scale_ptr, NUM_SCALES, NUM_SCALES, inside.shape[0], NUM_SCALES)
    tile = tl.load(ptrs, mask=inside[:, None] & (tl.arange(0, NUM_SCALES) // 2 == PAIR)[None, :], other=0.0)
    return tl.split(tl.split(tl.permute(tl.reshape(tile, [inside.shape[0], 2, 2]), (0, 2, 1)))[PAIR])


@triton.jit
def _chunk(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    batch: tl.tuple,
    head: tl.tensor,
    first_row: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    state: tl.tensor,
    CHUNK: tl.constexpr,
    FUSE_NORM: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Store the outputs of up to `count` tokens from `first`, and return the state after them."""
    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    inside, place = tl.arange(0, CHUNK) < count, head * tl.cast(batch.num_tokens, tl.int64) + first
    row_ptr = mixed_ptr + first * sizes.conv_dim
    q_ptrs, key_mask = token_tile(
        row_ptr + head // sizes.group * sizes.K, sizes.conv_dim, sizes.K, CHUNK, sizes.BLOCK_K
    )
    v_ptr = row_ptr + 2 * sizes.key_dim + head * sizes.V + first_row
    v_ptrs, value_mask = token_tile(v_ptr, sizes.conv_dim, sizes.V - first_row, CHUNK, state.shape[0])
    square_ptrs, square_mask = square_tile(squares_ptr, place, count, CHUNK)
    scale_ptr = scales_ptr + place * NUM_SCALES
    q = tl.load(q_ptrs, mask=key_mask & inside[:, None], other=0.0)
    k = tl.load(q_ptrs + sizes.key_dim, mask=key_mask & inside[:, None], other=0.0)
    v = tl.load(v_ptrs, mask=value_mask & inside[:, None], other=0.0)
    inverse = tl.load(square_ptrs, mask=square_mask, other=0.0)
    attention = tl.load(square_ptrs + CHUNK, mask=square_mask, other=0.0)
    decay = tl.load(scale_ptr + CHUNK_DECAY)
    if FUSE_NORM and PTX:
        lines = tl.arange(0, (sizes.BLOCK_V + 63) // 64) * 64
        prefetch(
            *head_rows(qkvz, batch, sizes.z_offset + value_column(sizes, head), first, count, lines, sizes.V, CHUNK)
        )

    old = narrow(state, dtype)
    read_scale, _ = _load_scales(scale_ptr, inside, 0)
    recalled = narrow(matmul(old, tl.trans(k), None, PTX) * read_scale[None, :], dtype)
    # v has a matmul of its own. So it goes from memory to the matrix unit, and takes no registers on its way.
    u = matmul(recalled, tl.trans(inverse), matmul(tl.trans(v), tl.trans(inverse), None, PTX), PTX)
    write_scale, query_scale = _load_scales(scale_ptr, inside, 1)
    written, u = narrow(u * write_scale[None, :], dtype), narrow(u, dtype)
    o = matmul(u, tl.trans(attention), matmul(old, tl.trans(q), None, PTX) * query_scale[None, :], PTX)
    o = tl.trans(narrow(o, dtype))
    if not FUSE_NORM:
        # With v's own pointers, the compiler would keep those of every chunk in flight in registers.
        o_ptr = mixed_ptr + (first * sizes.conv_dim + (2 * sizes.key_dim + head * sizes.V + first_row))
        tl.store(token_tile(o_ptr, sizes.conv_dim, sizes.V, CHUNK, o.shape[1])[0], o, mask=value_mask & inside[:, None])
    state = matmul(written, k, state * decay, PTX)
    if FUSE_NORM:
        if count > 0:  # It always is. A load in a branch is not buffered in shared memory, which is full.
            z = load_gate(qkvz, sizes, batch, head, first, count, CHUNK)
            # This is o. Triton then spreads it over the threads as z is, in which a token's sum stays within a warp.
            beside_z = tl.where(count < 0, z.to(o.dtype, bitcast=True), o)
            store_normed(out, sizes, norm, batch, beside_z, z, head, first, count, PTX)
    return state


@triton.jit
def delta_scan(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    progress_ptr: tl.tensor,
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    pool: tl.tuple,
    batch: tl.tuple,
    has_initial: tl.tuple,
    checkpoints: tl.tuple,
    span: tl.int32,
    CHUNK: tl.constexpr,
    SLICE_V: tl.constexpr,
    STAGES: tl.constexpr,
    FUSE_NORM: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Replace v in `mixed` with the outputs or, with FUSE_NORM, store their norm in `out`. See `kernel_solve.py`.

    A program takes SLICE_V rows of one head's [V, K] state. With 32 heads, V = 128 and SLICE_V = 64, programs 0-63
    take the last sequence and programs 64-127 the one before it: engines put their prefills after their decodes.

    Every tile here is [SLICE_V, tokens] or [SLICE_V, K]. So each matmul's result is the next one's left operand, and
    stays in registers. With 16-bit inputs the operands are bf16, since a state can exceed fp16's range.

    With a `span`, it reports in `progress` how many tokens it has done, so that the norm can follow on other cores. A
    report stalls its loads, so each comes after half of the remaining tokens, and at least `span` of them.
    """
    pdl_wait_then_release(PDL)
    slices: tl.constexpr = (sizes.V + SLICE_V - 1) // SLICE_V
    first_row, head = tl.program_id(0) % slices * SLICE_V, tl.program_id(0) // slices % sizes.v_heads
    sequence = batch.num_seqs - 1 - tl.program_id(0) // (slices * sizes.v_heads)
    start, length, valid = chunked_bounds(batch, sequence + 1)
    line, live, resumes = open_sequence(batch, has_initial, sequence, start, valid, False)
    checkpoint, checkpoint_line = load_checkpoint(batch, checkpoints, sequence, length)
    if ~live | (checkpoint < 0):  # It never is negative. Asking starts its loads with the others, before the branch.
        return

    state_ptrs, mask = state_tile(pool, sizes, line, head, first_row, SLICE_V)
    state = tl.load(state_ptrs, mask=mask & resumes, other=0.0).to(tl.float32)
    done = 0
    # A store of the state inside the loop over chunks would cost it registers, so a span ends at the checkpoint.
    # The chunks start anew there, as `delta_solve`'s do.
    while done < length:
        end = tl.where(done < checkpoint, checkpoint, length)
        if span > 0:
            end = tl.minimum(end, done + tl.maximum((length - done) // (2 * CHUNK) * CHUNK, span))
        for offset in tl.range(done, end, CHUNK, num_stages=STAGES):
            state = _chunk(
                mixed_ptr, squares_ptr, scales_ptr, qkvz, out, sizes, norm, batch, head, first_row,
                (start + offset).to(tl.int64), end - offset, state, CHUNK, FUSE_NORM, PTX,
            )  # fmt: skip
        if span > 0:
            tl.debug_barrier()  # One thread makes the atomic, and its release must cover the stores of all.
            entry = (sequence * sizes.v_heads + head) * slices + first_row // SLICE_V
            tl.atomic_xchg(progress_ptr + entry, end, sem="release")
        for is_last in range(tl.where(end == checkpoint, 0, 1), tl.where(end == length, 2, 1)):
            ptrs, _ = state_tile(pool, sizes, tl.where(is_last == 1, line, checkpoint_line), head, first_row, SLICE_V)
            tl.store(ptrs, narrow(state, pool.ptr.dtype.element_ty), mask=mask)
        done = end
