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
from tilestep.recurrent.gated_delta.gpu.kernel_steps import (
    find_chunk,
    load_gates,
    matmul,
    open_sequence,
    row_of,
    token_tile,
)
from tilestep.recurrent.gated_delta.kernel_gates import inverse_length

# A token's four scales multiply S k, S q and u; and S from the start of the chunk to its end.
CHUNK_DECAY, NUM_SCALES = tl.constexpr(3), tl.constexpr(4)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangle of side 2^LEVELS, in blocks that double.

    If X inverts the diagonal blocks of side n, and B holds the n x n block under each pair of them, then X - X B X
    inverts the diagonal blocks of side 2n. No entry exceeds 2, unlike in a power series, so fp16 holds them well.
    """
    rows, columns = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ 1 == columns, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks, known = tl.where(rows >> level ^ 1 == columns >> level, -lower, 0.0).to(dtype), inverse.to(dtype)
        inverse = matmul(matmul(known, blocks, None, PTX).to(dtype), known, inverse, PTX)
    return inverse


@triton.jit
def _inverse_lengths(tile: tl.tensor) -> tl.tensor:
    wide = tile.to(tl.float32)
    return inverse_length(tl.sum(wide * wide, 1))


@triton.jit
def delta_solve(
    mixed_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sizes: tl.tuple,
    gates: tl.tuple,
    batch: tl.tuple,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk of one value head: with 32 heads, program 33 has head 1 of the second chunk number.

    `squares` is [heads, tokens, 2, CHUNK]. It gets a token's row of (I + A)^-1, and its row of the weights that
    o gives u. `scales` is [heads, tokens, NUM_SCALES]. Both go by the token, so a short sequence takes little room.
    """
    pdl_wait_then_release(PDL)
    head = tl.program_id(0) % sizes.v_heads
    sequence, start, length, valid, offset = find_chunk(batch, tl.program_id(0) // sizes.v_heads, CHUNK)
    _, live, _ = open_sequence(batch, None, sequence, start, valid, False)
    if ~live | (offset >= length):
        return

    first, tokens = (start + offset).to(tl.int64), tl.arange(0, CHUNK)
    inside = tokens < length - offset
    q_ptr = mixed_ptr + first * sizes.conv_dim + head // sizes.group * sizes.K
    q_ptrs, mask = token_tile(q_ptr, sizes.conv_dim, sizes.K, CHUNK, sizes.BLOCK_K)
    q = tl.load(q_ptrs, mask=mask & inside[:, None], other=0.0)
    k = tl.load(q_ptrs + sizes.key_dim, mask=mask & inside[:, None], other=0.0)
    rows, found = row_of(batch, first + tokens, inside)
    beta, log_decay = load_gates(gates, sizes, head, rows, found, PTX)
    g = tl.cumsum(tl.where(inside, log_decay, 0.0), 0)
    last = tl.sum(tl.where(tokens == CHUNK - 1, g, 0.0))
    q_scale, k_scale = _inverse_lengths(q) * sizes.K**-0.5, _inverse_lengths(k)

    num_tokens = tl.cast(batch.num_tokens, tl.int64)
    scale_ptrs = scales_ptr + (head * num_tokens + first + tokens) * NUM_SCALES
    tl.store(scale_ptrs, -tl.exp(g) * k_scale, mask=inside)
    tl.store(scale_ptrs + 1, tl.exp(g) * q_scale, mask=inside)
    tl.store(scale_ptrs + 2, tl.exp(last - g) * (beta * k_scale), mask=inside)
    tl.store(scale_ptrs + CHUNK_DECAY, tl.exp(last), mask=inside)

    # A difference above the diagonal is positive, and its exp could overflow.
    between = tl.exp(tl.where(tokens[:, None] >= tokens[None, :], g[:, None] - g[None, :], -float("inf")))
    between *= (beta * k_scale)[None, :]
    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    square_ptrs, _ = token_tile(squares_ptr + (head * num_tokens + first) * (2 * CHUNK), 2 * CHUNK, CHUNK, CHUNK, CHUNK)
    attention = matmul(q, tl.trans(k), None, PTX) * between * q_scale[:, None]
    tl.store(square_ptrs + CHUNK, narrow(attention, dtype), mask=inside[:, None])
    system = matmul(k, tl.trans(k), None, PTX) * between * k_scale[:, None]
    lower = tl.where(tokens[:, None] > tokens[None, :], system, 0.0)
    inverse = _invert(lower, LEVELS, tl.float32 if dtype == tl.float32 else tl.float16, PTX)
    tl.store(square_ptrs, narrow(inverse, dtype), mask=inside[:, None])
