"""The residual add and the norm. `launcher.py` describes the tuples."""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_release, pdl_wait
from tilestep._device.quantize import store_quantized


@triton.jit
def load_norm_weight(norm: "tl.tuple") -> tl.tensor:
    columns = tl.arange(0, norm.BLOCK)[None, :]
    if norm.weight_ptr is None:
        weight = tl.zeros(columns.shape, tl.float32)
    else:
        weight = tl.load(norm.weight_ptr + columns.to(tl.int64) * norm.WEIGHT_STRIDE, columns < norm.HIDDEN, 0.0)
    return weight


@triton.jit
def add_and_normalise(norm: "tl.tuple", weight: tl.tensor, token: tl.tensor, stores_sum: tl.tensor) -> tl.tensor:
    """The token's result as [1, BLOCK] in fp32, already rounded to x's dtype."""
    dtype: tl.constexpr = norm.x_ptr.dtype.element_ty
    columns = tl.arange(0, norm.BLOCK)[None, :]
    inside = columns < norm.HIDDEN
    h = tl.load(norm.x_ptr + token * norm.x_stride + columns, inside, 0.0).to(tl.float32)
    if norm.residual_ptr is not None:
        h += tl.load(norm.residual_ptr + token * norm.residual_stride + columns, inside, 0.0).to(tl.float32)
        total = narrow(h, dtype)
        tl.store(norm.sum_ptr + token * norm.sum_stride + columns, total, inside & stores_sum)
        h = total.to(tl.float32)
    if norm.weight_ptr is not None:
        factor = weight.to(tl.float32) + 1.0 if norm.GEMMA else weight.to(tl.float32)
        mean = tl.sum(h * h, 1, keep_dims=True) * (1.0 / norm.HIDDEN)
        h = narrow(h * tl.rsqrt(mean + norm.EPS) * factor, dtype).to(tl.float32)
    return h


@triton.jit
def linear_norm(
    norm: "tl.tuple", copies: "tl.tuple", COUNT: tl.constexpr, EARLY_TRIGGER: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Add and normalise. Program t stores token t in each of the COUNT `copies`, quantised if that has scales.

    For an FP8 and a bf16 projection of 2,048 inputs there are two: e4m3 codes with 16 scales a token, and bf16 values.
    With EARLY_TRIGGER, the matmul after it can fetch its weights while the kernel ahead of it is still running.
    """
    pdl_release(PDL and EARLY_TRIGGER)
    weight, token = load_norm_weight(norm), tl.program_id(0).to(tl.int64)
    pdl_wait(PDL)
    pdl_release(PDL and not EARLY_TRIGGER)
    y = add_and_normalise(norm, weight, token, True)
    for i in tl.static_range(COUNT):
        store_copy(copies[i], y, token, 0, norm.HIDDEN)


@triton.jit
def store_copy(copy: "tl.tuple", y: tl.tensor, token: tl.tensor, first: tl.tensor, HIDDEN: tl.constexpr) -> None:
    """Store a token's columns from `first` on. They must be whole groups, if the copy is quantised."""
    row_ptr = copy.ptr + token * copy.stride
    if copy.scales_ptr is None:
        columns = first + tl.arange(0, y.shape[1])[None, :]
        tl.store(row_ptr + columns, y, columns < HIDDEN)
    elif copy.group_stride is None:
        groups: tl.constexpr = (HIDDEN + copy.GROUP_SIZE - 1) // copy.GROUP_SIZE if copy.GROUP_SIZE > 0 else 1
        store_quantized(y, first, row_ptr, copy.scales_ptr + token * groups, 1, copy.GROUP_SIZE, HIDDEN)
    else:
        store_quantized(y, first, row_ptr, copy.scales_ptr + token, copy.group_stride, copy.GROUP_SIZE, HIDDEN)
