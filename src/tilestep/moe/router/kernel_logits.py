"""These kernels compute the router's logits and the shared expert's gate, on GPUs and on Ascend."""

import triton
import triton.language as tl

from tilestep._device.indexing import grid_stride_range
from tilestep._device.math import sigmoid
from tilestep._device.pdl import pdl_wait_then_release
from tilestep._device.tiles import load_tile


@triton.jit
def router_logits(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    x_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job multiplies BLOCK_M tokens by BLOCK_N experts, over SPLIT_SIZE of the hidden values.

    A few tokens would give few jobs, so they split the sum. With 256 experts, HIDDEN = 2048, BLOCK_N = 16 and 8 splits,
    job 19 is split 1 of experts 48-63, which is hidden values 256-511. `logits` is [SPLITS, tokens, experts] in fp32,
    and its reader adds the splits in order.
    """
    n_blocks: tl.constexpr = (NUM_EXPERTS + BLOCK_N - 1) // BLOCK_N
    down, across = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    pdl_wait_then_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        expert, split, token = job % n_blocks * BLOCK_N, job // n_blocks % SPLITS, job // (n_blocks * SPLITS) * BLOCK_M
        tokens_left, experts_left = num_tokens - token, NUM_EXPERTS - expert
        rows_ptr = x_ptr + tl.cast(token, tl.int64) * x_stride
        experts_ptr = weight_ptr + tl.cast(expert, tl.int64) * row_stride
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for offset in range(0, SPLIT_SIZE, BLOCK_K):
            k = split * SPLIT_SIZE + offset
            k_left = tl.maximum(HIDDEN - k, 0) if HIDDEN % SPLIT_SIZE != 0 else BLOCK_K
            rows = load_tile(rows_ptr + k, x_stride, 1, tokens_left, k_left, BLOCK_M, BLOCK_K)
            corner = experts_ptr + tl.cast(k, tl.int64) * column_stride
            weights = load_tile(corner, row_stride, column_stride, experts_left, k_left, BLOCK_N, BLOCK_K)
            if rows.dtype != weights.dtype:
                rows, weights = rows.to(tl.float32), weights.to(tl.float32)
            acc = tl.dot(rows, tl.trans(weights), acc, input_precision=PRECISION)
        first = (tl.cast(split, tl.int64) * num_tokens + token) * NUM_EXPERTS + expert
        mask = (down < tokens_left) & (across < experts_left)
        tl.store(logits_ptr + first + down * NUM_EXPERTS + across, acc, mask=mask)


@triton.jit
def gate_token(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shared_weight_ptr: tl.tensor,
    x_stride: tl.int64,
    GATE_STRIDE: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_BLOCK: tl.constexpr,
    token: tl.tensor,
) -> None:
    """Store shared_weight[token] = sigmoid(x[token] . gate)."""
    lanes, token = tl.arange(0, GATE_BLOCK), tl.cast(token, tl.int64)
    acc = tl.zeros([GATE_BLOCK], tl.float32)
    for first in range(0, HIDDEN, GATE_BLOCK):
        mask = lanes < HIDDEN - first
        row = tl.load(x_ptr + token * x_stride + first + lanes, mask=mask, other=0.0)
        gate_ptrs = gate_ptr + tl.cast(first, tl.int64) * GATE_STRIDE + lanes.to(tl.int64) * GATE_STRIDE
        acc += row.to(tl.float32) * tl.load(gate_ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(shared_weight_ptr + token + tl.arange(0, 1), sigmoid(tl.sum(acc[None, :], 1), False))


@triton.jit
def shared_gate(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shared_weight_ptr: tl.tensor,
    jobs: tl.int32,
    x_stride: tl.int64,
    GATE_STRIDE: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_BLOCK: tl.constexpr,
) -> None:
    """Job t gives token t its weight for the shared expert. A GPU does this inside `moe_block_prepare`."""
    first_job, end, step = grid_stride_range(jobs)
    for token in range(first_job, end, step):
        gate_token(x_ptr, gate_ptr, shared_weight_ptr, x_stride, GATE_STRIDE, HIDDEN, GATE_BLOCK, token)
