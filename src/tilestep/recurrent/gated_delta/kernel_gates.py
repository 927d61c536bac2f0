"""The delta rule's elementwise steps, in fp32. The GPU's kernels and Ascend's share them."""

import triton
import triton.language as tl

from tilestep._device.math import narrow, sigmoid
from tilestep.recurrent.gated_delta import arguments

_MIN_LOG_DECAY = tl.constexpr(arguments.MIN_LOG_DECAY)
# Below this, softplus(x) is taken as exp(x) times a short series, since 1 + exp(x) would lose its digits.
_SOFTPLUS_TAIL = tl.constexpr(-4.0)


@triton.jit
def log_decay_of(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """-exp(A_log) * softplus(a + dt_bias). A NaN stays one.

    Far below zero, softplus(x) is nearly exp(x), and x joins A_log in one exponent. So A_log = 100 and x = -200 give
    -exp(-100), where the two factors alone would be infinity and zero.
    """
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    small, in_tail = tl.exp(-tl.abs(x)), x < _SOFTPLUS_TAIL
    series = 1.0 + small * (small * (1.0 / 3.0) - 0.5)
    factor = tl.where(in_tail, series, tl.where(x > 0, x, 0.0) + tl.log(1.0 + small))
    log_decay = -tl.exp(a_log.to(tl.float32) + tl.where(in_tail, x, 0.0)) * factor
    return tl.where(log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, log_decay)


@triton.jit
def as_stored(values: tl.tensor, pool_ptr: tl.tensor) -> tl.tensor:
    """The fp32 values that the next step would read, if these went through the pool."""
    return narrow(values, pool_ptr.dtype.element_ty).to(tl.float32)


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
    """Return the gated RMS norm of o, whose last axis is one head, zero past V. The caller may pass its `squares`."""
    z = z.to(tl.float32)
    gate = sigmoid(z, PTX)
    if SILU_GATE:
        gate *= z
    if squares is None:
        squares = tl.sum(o * o, len(o.shape) - 1, keep_dims=True)
    return o * tl.rsqrt(squares * (1.0 / V) + eps) * weight.to(tl.float32) * gate
