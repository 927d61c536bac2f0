"""The prefill's second launch: all that a chunk needs which does not depend on the state.

Within a chunk, let g be the running sum of the log decays, and S the state at its start. Token i adds beta_i u_i k_i^T
to the state, where

    u_i = v_i - exp(g_i) S k_i - sum over j < i of exp(g_i - g_j) (k_i . k_j) beta_j u_j

That is a triangular system, (I + A) u = r, with r_i = v_i - exp(g_i) S k_i. The token's output is

    o_i = exp(g_i) S q_i + sum over j <= i of exp(g_i - g_j) (q_i . k_j) beta_j u_j

q and k stay in scratch as the conv left them. Their norms are folded into what this kernel writes.
"""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.gated_delta.gpu.kernel_norm import head_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import (
    find_chunk,
    load_checkpoint,
    load_gates,
    matmul,
    open_sequence,
    row_of,
    square_tile,
    token_tile,
)
from tilestep.recurrent.gated_delta.kernel_gates import inverse_length

# A token's four scales multiply S k, S from the start of the chunk to its end, u and S q.
CHUNK_DECAY, NUM_SCALES = tl.constexpr(1), tl.constexpr(4)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _double(
    inverse: tl.tensor, system: tl.tensor, FIRST: tl.constexpr, LAST: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """From the inverses of the diagonal blocks of side 2^FIRST, those of side 2^LAST. `system` is -A.

    If X inverts the diagonal blocks of side n, and B holds the n x n block of A under each pair of them, then
    X - X B X inverts those of side 2n. No entry exceeds 2, unlike in a power series, so fp16 holds them well.
    """
    rows, columns = tl.arange(0, system.shape[-1])[:, None], tl.arange(0, system.shape[-1])[None, :]
    for level in tl.static_range(FIRST, LAST):
        known = inverse.to(system.dtype)
        paired = tl.where(rows >> level ^ 1 == columns >> level, 1.0, 0.0).to(system.dtype)
        inverse = matmul(matmul(known, system, None, PTX).to(system.dtype) * paired, known, inverse, PTX)
    return inverse


@triton.jit
def _invert(system: tl.tensor, LEVELS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """(I - system)^-1 for a strictly lower triangle of side 2^LEVELS.

    Its diagonal blocks of side 16 come first, as a batch: a warp multiplies one by itself. The masks here are factors,
    since fp16 values are multiplied in pairs and selected one by one.
    """
    count: tl.constexpr = system.shape[0] // 16
    tiles, block = tl.reshape(system, [count, 16, count, 16]), tl.arange(0, count)
    diagonal = tl.where(block[:, None, None, None] == block[None, None, :, None], 1.0, 0.0).to(system.dtype)
    blocks = tl.sum(tiles * diagonal, 2).to(system.dtype)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    pairs = tl.where(rows == columns, 1.0, tl.where(rows ^ 1 == columns, blocks, 0.0))
    small = _double(pairs.to(tl.float32), blocks, 1, 4, PTX).to(system.dtype)
    # The zeros keep the result in the registers that the next matmul reads.
    inverse = tl.reshape(tiles * 0.0 + small[:, :, None, :] * diagonal, system.shape)
    return _double(inverse.to(tl.float32), system, 4, LEVELS, PTX)


@triton.jit
def _zero_outputs(
    out: tl.tuple, sizes: tl.tuple, batch: tl.tuple, head: tl.tensor, first: tl.tensor, count: tl.tensor
) -> None:
    for token in range(0, count, 8):
        lanes = tl.arange(0, sizes.BLOCK_V)
        ptrs, mask = head_rows(out, batch, head * sizes.V, first + token, count - token, lanes, sizes.V, 8)
        tl.store(ptrs, 0.0, mask=mask)


@triton.jit
def _inverse_lengths(products: tl.tensor) -> tl.tensor:
    """Return the vectors' inverse lengths, from the diagonal of the matrix of their products."""
    lanes = tl.arange(0, products.shape[0])
    return inverse_length(tl.sum(tl.where(lanes[:, None] == lanes[None, :], products, 0.0), 1))


@triton.jit
def _solve_chunk(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sizes: tl.tuple,
    gates: tl.tuple,
    batch: tl.tuple,
    first_head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Store the squares and scales of up to `count` packed tokens from `first`."""
    tokens = tl.arange(0, CHUNK)
    inside = tokens < count
    q_ptr = mixed_ptr + first * sizes.conv_dim + first_head // sizes.group * sizes.K
    q_ptrs, mask = token_tile(q_ptr, sizes.conv_dim, sizes.K, CHUNK, sizes.BLOCK_K)
    q = tl.load(q_ptrs, mask=mask & inside[:, None], other=0.0)
    k = tl.load(q_ptrs + sizes.key_dim, mask=mask & inside[:, None], other=0.0)
    rows, found = row_of(batch, first + tokens, inside)
    all_gates: tl.tuple = ()
    for member in tl.static_range(HEADS):
        all_gates += (load_gates(gates, sizes, first_head + member, rows, found, PTX),)

    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    q_scale, kk = _inverse_lengths(matmul(q, tl.trans(q), None, PTX)), matmul(k, tl.trans(k), None, PTX)
    k_scale, ahead = _inverse_lengths(kk), tokens[:, None] - tokens[None, :]
    kk = tl.where(ahead > 0, kk * -k_scale[:, None] * k_scale[None, :], 0.0)
    q_scale *= sizes.K**-0.5
    qk = tl.where(ahead >= 0, matmul(q, tl.trans(k), None, PTX) * q_scale[:, None] * k_scale[None, :], 0.0)

    num_tokens = tl.cast(batch.num_tokens, tl.int64)
    systems: tl.tuple = ()
    for member in tl.static_range(HEADS):
        beta, log_decay = all_gates[member]
        # These are logarithms to the base 2. Token j's write has decayed to 2^(g_i - origin_j) by token i.
        g = tl.cumsum(tl.where(inside, log_decay * _LOG2_E, 0.0), 0)
        origin, last = g - tl.log2(beta), tl.sum(tl.where(tokens == CHUNK - 1, g, 0.0))
        place = (first_head + member) * num_tokens + first
        even = tl.join(-tl.exp2(g) * k_scale, tl.exp2(last - origin) * k_scale)
        odd = tl.join(tl.exp2(last) + tl.zeros_like(g), tl.exp2(g) * q_scale)
        scale_ptrs, _ = token_tile(scales_ptr + place * NUM_SCALES, NUM_SCALES, NUM_SCALES, CHUNK, NUM_SCALES)
        tl.store(scale_ptrs, tl.reshape(tl.join(even, odd), [CHUNK, NUM_SCALES]), mask=inside[:, None])
        # Below the diagonal this is at most beta, which is at most 2. Above it, it could overflow.
        between = tl.exp2(tl.minimum(g[:, None] - origin[None, :], 1.0, tl.PropagateNan.ALL))
        square_ptrs, square_mask = square_tile(squares_ptr, place, count, CHUNK)
        tl.store(square_ptrs + CHUNK, narrow(qk * between, dtype), mask=square_mask)
        systems += ((kk * between).to(tl.float32 if dtype == tl.float32 else tl.float16),)
    for member in tl.static_range(HEADS):
        place = (first_head + member) * num_tokens + first
        square_ptrs, square_mask = square_tile(squares_ptr, place, count, CHUNK)
        tl.store(square_ptrs, narrow(_invert(systems[member], LEVELS, PTX), dtype), mask=square_mask)


@triton.jit
def delta_solve(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    progress_ptr: tl.tensor,
    out: tl.tuple,
    sizes: tl.tuple,
    gates: tl.tuple,
    batch: tl.tuple,
    checkpoints: tl.tuple,
    span: tl.int32,
    HEADS: tl.constexpr,
    SLICES: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Solve each chunk's system, for HEADS value heads that share q and k in each program. Padding zeroes `out`.

    With 32 heads and HEADS = 2, program 17 has heads 2 and 3 of the second chunk number.

    The chunks start anew at a checkpoint. With CHUNK = 64, 200 tokens and a checkpoint at 96, they start at 0, 64, 96
    and 160. The second chunk number takes those at 64 and 96, so the grid is the same with any checkpoints.

    `squares` is [heads, tokens, 2, CHUNK]. It gets a token's row of (I + A)^-1, and its row of the weights that
    o gives u. `scales` is [heads, tokens, NUM_SCALES]. Both go by the token, so a short sequence takes little room.
    """
    pdl_wait_then_release(PDL)
    programs: tl.constexpr = sizes.v_heads // HEADS
    first_head = tl.program_id(0) % programs * HEADS
    sequence, start, length, valid, offset = find_chunk(batch, tl.program_id(0) // programs, CHUNK)
    _, live, _ = open_sequence(batch, None, sequence, start, valid, False)
    checkpoint, _ = load_checkpoint(batch, checkpoints, sequence, length)
    if ~live | (offset >= length) | (checkpoint < 0):  # It never is negative. Asking starts its loads with the others.
        for head in range(first_head, first_head + HEADS):
            _zero_outputs(out, sizes, batch, head, start + offset, tl.minimum(length - offset, CHUNK))
        return

    if (span > 0) & (offset == 0):
        for entry in tl.static_range(HEADS * SLICES):
            tl.store(progress_ptr + (sequence * sizes.v_heads + first_head) * SLICES + entry, 0)
    first = offset + tl.where(offset + CHUNK > checkpoint, checkpoint % CHUNK, 0)
    if first < length:
        _solve_chunk(
            mixed_ptr, squares_ptr, scales_ptr, sizes, gates, batch, first_head, (start + first).to(tl.int64),
            length - first, HEADS, CHUNK, LEVELS, PTX,
        )  # fmt: skip
    # This short chunk has its own copy of the code, since a loop over both would spill registers for every chunk.
    if (offset < checkpoint) & (checkpoint < offset + CHUNK):
        _solve_chunk(
            mixed_ptr, squares_ptr, scales_ptr, sizes, gates, batch, first_head, (start + offset).to(tl.int64),
            checkpoint - offset, HEADS, CHUNK, LEVELS, PTX,
        )  # fmt: skip
