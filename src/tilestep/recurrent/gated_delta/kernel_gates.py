"""The delta rule's elementwise steps, in fp32. The GPU's kernels and Ascend's share them."""

import triton
import triton.language as tl

from tilestep._device.math import sigmoid
from tilestep.recurrent.gated_delta import arguments

_MIN_LOG_DECAY = tl.constexpr(arguments.MIN_LOG_DECAY)


@triton.jit
def log_decay_of(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """-exp(A_log) * softplus(a + dt_bias). A NaN stays one."""
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    softplus = tl.where(x > 0, x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    log_decay = -tl.exp(a_log.to(tl.float32)) * softplus
    return tl.where(log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, log_decay)


@triton.jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    """What normalises a q or a k, from the sum of its squares."""
    return tl.rsqrt(squares + 1e-6)


@triton.jit
def gated_norm(
    o: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    V: tl.constexpr,
    SILU_GATE: tl.constexpr,
    PTX: tl.constexpr,
    squares: tl.tensor = None,
) -> tl.tensor:
    """The last axis is one head, and o is zero past its V values. The caller may have summed their `squares`."""
    z = z.to(tl.float32)
    gate = sigmoid(z, PTX)
    if SILU_GATE:
        gate *= z
    if squares is None:
        squares = tl.sum(o * o, len(o.shape) - 1, keep_dims=True)
    return o * tl.rsqrt(squares * (1.0 / V) + eps) * weight.to(tl.float32) * gate
