"""A call's projections as a kernel's arguments. A `Fixed` field is compiled in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Fixed, Pointer, own_pointer, stride_of
from tilestep._runtime.rows import rows_of
from tilestep._runtime.target import Target
from tilestep.formats.matmul.operands import PartArgs, WeightArgs
from tilestep.linear.gpu.inputs import vector_of
from tilestep.linear.projection import Projection
from tilestep.linear.tiles import LinearShape

Pairs = Sequence[tuple[Projection, Tensor]]  # Each projection with its destination. The one with most outputs is last.


class MatrixArgs(NamedTuple):
    """One projection as a kernel argument. A program computes BLOCK_N of its N outputs."""

    weights: WeightArgs
    out_ptr: Pointer
    out_stride: Any
    bias_ptr: Pointer | None
    BIAS_STRIDE: Fixed
    FORMAT: Fixed
    N: Fixed
    K: Fixed
    PID_START: Fixed
    PID_END: Fixed
    BLOCK_N: Fixed
    BLOCK_K: Fixed
    STAGES: Fixed = Fixed(None)
    UNROLL: Fixed = Fixed(None)
    PREFETCH: Fixed = Fixed(0)


def weights_of(matrices: Sequence[MatrixArgs]) -> tuple[Any, ...]:
    return tuple((matrix.weights, matrix.bias_ptr) for matrix in matrices)


def bits_of(projection: Projection) -> int:
    return projection._format.bits(projection.weight)


def shape_of(projection: Projection, tokens: int) -> LinearShape:
    return LinearShape(projection.out_features, projection.in_features, bits_of(projection), tokens)


def matrix_args(
    projection: Projection, out: Tensor, target: Target, before: Sequence[MatrixArgs], splits: int, **tiles: Any
) -> MatrixArgs:
    """Describe a projection whose programs follow those of the matrices `before` it."""

    def part(tensor: Tensor) -> PartArgs:
        column_stride = stride_of(tensor, 1) if tensor.dim() > 1 else 0
        split_stride = column_stride and tensor.shape[1] // splits * column_stride
        return PartArgs(
            ptr=own_pointer(tensor), shared_ptr=Fixed(0), has_shared=Fixed(False),
            expert_stride=Fixed(split_stride), table_offset=Fixed(0), row_stride=Fixed(stride_of(tensor)),
            column_stride=Fixed(column_stride), aligned=Fixed(False),
        )  # fmt: skip

    n, k, first = projection.out_features, projection.in_features, before[-1].PID_END.value if before else 0
    steps = projection._format.matmul_steps(target, out.dtype)  # The result has x's dtype.
    weights = WeightArgs(tuple(map(part, projection._parts)), None, Fixed(0), Fixed(False))
    (out_ptr, out_stride), (bias_ptr, bias_stride) = rows_of(out), vector_of(projection.bias)
    return MatrixArgs(
        weights=weights, out_ptr=out_ptr, out_stride=out_stride, bias_ptr=bias_ptr, BIAS_STRIDE=bias_stride,
        FORMAT=Fixed(steps), N=Fixed(n), K=Fixed(k // splits), PID_START=Fixed(first),
        PID_END=Fixed(first + ceil_div(n, tiles["BLOCK_N"])), **{name: Fixed(value) for name, value in tiles.items()},
    )  # fmt: skip
