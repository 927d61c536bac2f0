"""The launches that make the projections' inputs. A `Fixed` field is compiled in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Early, Fixed, Launch, Pointer, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import rows_of
from tilestep._runtime.target import Target
from tilestep.formats.inputs import InputFormat
from tilestep.linear.arguments import LinearCall
from tilestep.linear.gpu.kernel_inputs import linear_inputs
from tilestep.linear.gpu.kernel_norm import linear_norm
from tilestep.linear.tiles import LONG_ROW, norm_warps

_INPUTS_BLOCK = 1024


class Norm(NamedTuple):
    x_ptr: Pointer
    x_stride: Any
    residual_ptr: Pointer | None
    residual_stride: Any
    sum_ptr: Pointer | None
    sum_stride: Any
    weight_ptr: Pointer | None
    WEIGHT_STRIDE: Fixed
    EPS: Fixed
    GEMMA: Fixed
    HIDDEN: Fixed
    BLOCK: Fixed


class Copy(NamedTuple):
    """The norm's result, in x's dtype or quantised. With a GROUP_SIZE of 0, a token has one scale."""

    ptr: Pointer
    stride: Any
    scales_ptr: Pointer | None = None
    GROUP_SIZE: Fixed = Fixed(0)
    group_stride: Any = None  # If it is given, the scales are stored by columns, so many apart.


def add_copies(
    pipeline: Pipeline, call: LinearCall, formats: Sequence[InputFormat | None], hidden: int
) -> dict[InputFormat | None, Copy]:
    """Return the projections' inputs in each format, and add a launch for those that cannot be x itself."""
    is_bare = call.residual is None and call.norm_weight is None
    is_gated = call.swiglu or call.gate is not None
    needed = [each for each in dict.fromkeys(formats) if each or is_gated or not is_bare]
    copies = {each: _new_copy(pipeline, call.x, hidden, each) for each in needed}
    if copies and is_bare and (is_gated or hidden > LONG_ROW):
        pipeline.add(inputs_launch(call, list(copies.values()), hidden, pipeline.target, Wait.AFTER_TRIGGER))
    elif copies:
        pipeline.add(norm_launch(call, list(copies.values()), pipeline.target, Wait.AFTER_TRIGGER))
    return {None: Copy(*rows_of(call.x)), **copies}


def norm_launch(call: LinearCall, copies: Sequence[Copy], target: Target, wait: Wait) -> Launch:
    args = {
        "norm": norm_of(call),
        "copies": tuple(copies),
        "COUNT": len(copies),
        "EARLY_TRIGGER": wait is Wait.AFTER_TRIGGER,
        "PDL": target.supports_pdl,
    }
    warps, early = norm_warps(exact(call.x.shape[1])), Early(weights=pointer(call.norm_weight))
    return Launch(linear_norm, (call.x.shape[0],), args, warps, wait=wait, early=early)


def inputs_launch(
    call: LinearCall, copies: Sequence[Copy], hidden: int, target: Target, wait: Wait, most: int = _INPUTS_BLOCK
) -> Launch:
    """A copy with one scale for each token needs its whole row in one program."""
    by_token = any(copy.scales_ptr is not None and not copy.GROUP_SIZE.value for copy in copies)
    block = next_pow2(hidden) if by_token else min(next_pow2(hidden), most)
    args: Any = {"x": Copy(*rows_of(call.x)), "gate": Copy(*rows_of(call.gate)), "copies": tuple(copies)}
    args |= {"COUNT": len(copies), "HIDDEN": hidden, "BLOCK": block, "SWIGLU": call.swiglu}
    args |= {"EARLY_TRIGGER": wait is Wait.AFTER_TRIGGER, "PTX": target.has_ptx, "PDL": target.supports_pdl}
    grid = (call.x.shape[0] * ceil_div(hidden, block),)
    return Launch(linear_inputs, grid, args, norm_warps(block), wait=wait)


def vector_of(vector: Tensor | None) -> tuple[Any, Fixed]:
    return own_pointer(vector), Fixed(stride_of(vector))


def norm_of(call: LinearCall) -> Norm:
    hidden = exact(call.x.shape[1])
    (x_ptr, x_stride), (residual_ptr, residual_stride) = rows_of(call.x), rows_of(call.residual)
    (sum_ptr, sum_stride), (weight_ptr, weight_stride) = rows_of(call.residual_out), vector_of(call.norm_weight)
    return Norm(
        x_ptr=x_ptr, x_stride=x_stride, residual_ptr=residual_ptr, residual_stride=residual_stride, sum_ptr=sum_ptr,
        sum_stride=sum_stride, weight_ptr=weight_ptr, WEIGHT_STRIDE=weight_stride, EPS=Fixed(float(call.eps)),
        GEMMA=Fixed(bool(call.gemma)), HIDDEN=Fixed(hidden), BLOCK=Fixed(next_pow2(hidden)),
    )  # fmt: skip


def _new_copy(pipeline: Pipeline, x: Tensor, hidden: int, format: InputFormat | None) -> Copy:
    tokens = x.shape[0]
    values = pipeline.scratch(format.dtype if format else x.dtype, tokens * hidden)
    if format is None:
        return Copy(values, Fixed(hidden))
    scales = pipeline.scratch(torch.float32, tokens * format.groups(hidden))
    return Copy(values, Fixed(hidden), scales, Fixed(format.group_size))
