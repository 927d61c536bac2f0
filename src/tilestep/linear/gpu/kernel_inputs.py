"""The inputs of projections that have no norm before them. No step needs a whole row, so programs share each."""

import triton
import triton.language as tl

from tilestep._device.math import narrow, sigmoid, silu
from tilestep._device.pdl import pdl_release, pdl_wait
from tilestep.linear.gpu.kernel_norm import store_copy


@triton.jit
def linear_inputs(
    x: "tl.tuple",
    gate: "tl.tuple",
    copies: "tl.tuple",
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    SWIGLU: tl.constexpr,
    EARLY_TRIGGER: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store x, the SwiGLU of its halves, or x times the sigmoid of `gate`, in each of the COUNT `copies`.

    With 17,408 inputs and BLOCK = 1,024, program 18 has inputs 1,024-2,047 of token 1, and so 8 of its FP8 scales.
    """
    pdl_release(PDL and EARLY_TRIGGER)
    blocks: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    columns = first + tl.arange(0, BLOCK)[None, :]
    ptrs = x.ptr + token * x.stride + columns
    pdl_wait(PDL)
    pdl_release(PDL and not EARLY_TRIGGER)
    y = tl.load(ptrs, columns < HIDDEN, 0.0).to(tl.float32)
    if SWIGLU:
        up = tl.load(ptrs + HIDDEN, columns < HIDDEN, 0.0).to(tl.float32)
        y = narrow(silu(y, PTX) * up, x.ptr.dtype.element_ty).to(tl.float32)
    if gate.ptr is not None:
        gates = tl.load(gate.ptr + token * gate.stride + columns, columns < HIDDEN, 0.0).to(tl.float32)
        y = narrow(y * sigmoid(gates, PTX), x.ptr.dtype.element_ty).to(tl.float32)
    for i in tl.static_range(COUNT):
        store_copy(copies[i], y, token, first, HIDDEN)
