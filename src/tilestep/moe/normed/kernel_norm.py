"""The kernel that adds the residual and normalises, and does what else it can for the block while it holds a token."""

import triton
import triton.language as tl

from tilestep._device.math import narrow, sigmoid
from tilestep._device.pdl import pdl_wait_then_release
from tilestep._device.quantize import store_quantized


@triton.jit
def router_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shared_weight_ptr: tl.tensor,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    sum_stride: tl.int64,
    NORM_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    EPS: tl.constexpr,
    GEMMA: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A token has BLOCKS programs. Each loads BLOCK_N rows of the router before it waits, and repeats the norm.

    With 256 experts and BLOCK_N = 2, program 130 has experts 4 and 5 of token 1. A token's first program also stores
    its sum and its norm. With no `logits_ptr`, that is its only program, and it may also quantise the token in groups
    of GROUP_SIZE, and weigh it for the shared expert.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    columns, experts = tl.arange(0, BLOCK)[None, :], block * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = columns < HIDDEN
    factors = tl.load(norm_weight_ptr + columns.to(tl.int64) * NORM_STRIDE, inside, 0.0)
    if logits_ptr is not None:
        rows = tl.minimum(experts, NUM_EXPERTS - 1).to(tl.int64)[:, None]
        weights = tl.load(weight_ptr + rows * ROW_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE, inside, 0.0)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + columns.to(tl.int64) * GATE_STRIDE, inside, 0.0)
    pdl_wait_then_release(PDL)
    x = tl.load(x_ptr + token * x_stride + columns, inside, 0.0).to(tl.float32)
    total = narrow(x + tl.load(residual_ptr + token * residual_stride + columns, inside, 0.0).to(tl.float32), dtype)
    h, scale = total.to(tl.float32), factors.to(tl.float32) + 1.0 if GEMMA else factors.to(tl.float32)
    normed = narrow(h * tl.rsqrt(tl.sum(h * h, 1, keep_dims=True) * (1.0 / HIDDEN) + EPS) * scale, dtype)
    if logits_ptr is not None:
        logits = tl.sum(weights.to(tl.float32) * normed.to(tl.float32), 1)
        tl.store(logits_ptr + token * NUM_EXPERTS + experts, logits, experts < NUM_EXPERTS)
    tl.store(sum_ptr + token * sum_stride + columns, total, inside & (block == 0))
    tl.store(normed_ptr + token * HIDDEN + columns, normed, inside & (block == 0))
    if gate_ptr is not None:
        weight = sigmoid(tl.sum(normed.to(tl.float32) * gate.to(tl.float32), 1), False)
        tl.store(shared_weight_ptr + token + tl.arange(0, 1), weight)
    if codes_ptr is not None:
        own_scales_ptr = scales_ptr + token * ((HIDDEN + GROUP_SIZE - 1) // GROUP_SIZE)
        store_quantized(normed.to(tl.float32), 0, codes_ptr + token * HIDDEN, own_scales_ptr, 1, GROUP_SIZE, HIDDEN)
