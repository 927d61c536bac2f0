"""This is the kernels' side of `moe/activations.py`."""

import triton
import triton.language as tl

from tilestep._device.math import sigmoid


@triton.jit
def activate(z: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Activate the gate `z` and multiply by `up`, which is None for experts that are not gated."""
    if up is not None:
        z = tl.minimum(z, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.minimum(up, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.maximum(up, -limit, propagate_nan=tl.PropagateNan.ALL)
    if ACTIVATION == "silu":
        hidden = z * sigmoid(z, PTX)
    elif ACTIVATION == "gelu":
        hidden = (tl.erf(z * 0.7071067811865476) + 1.0) * z * 0.5
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(t)) / 2 is sigmoid(2 t).
        hidden = z * sigmoid((z * z * 0.044715 + 1.0) * z * 1.5957691216057308, PTX)
    elif ACTIVATION == "relu2":
        hidden = tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)
        hidden *= hidden
    elif ACTIVATION == "swigluoai":
        hidden = z * sigmoid(z * 1.702, PTX)
        up += 1.0
    if up is not None:
        hidden *= up
    return hidden
