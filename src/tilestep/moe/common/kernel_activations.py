"""The kernels' side of `moe/activations.py`."""

import triton
import triton.language as tl

from tilestep._device.math import silu


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, propagate_nan=tl.PropagateNan.ALL), -limit, propagate_nan=tl.PropagateNan.ALL)
    if ACTIVATION == "silu":
        hidden = silu(gate, PTX) * up
    return hidden
