"""Which calls take `linear_strips`, and its launch."""

from typing import Any

import torch

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Early, Launch, Wait
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import has_fast_rows
from tilestep._runtime.target import Target
from tilestep.linear.arguments import LinearCall
from tilestep.linear.gpu.inputs import add_copies
from tilestep.linear.gpu.kernel_strips import linear_strips
from tilestep.linear.gpu.matrices import MatrixArgs, Pairs, bits_of, matrix_args, shape_of, weights_of
from tilestep.linear.projection import Projection
from tilestep.linear.tiles import STRIP_TOKENS, StripTiles

_PIECE = 32  # The most inputs in a thread's 16 bytes.
_WARP_BITS = 512  # What a warp takes of a row in a step.
_MOST_STEPS = 72  # The kernel's loop is unrolled, so more would take long to compile.


def strip_sizes(call: LinearCall, pairs: Pairs, target: Target) -> dict[int, StripTiles]:
    """The tiles for each size class that takes strips."""
    projections = [projection for projection, _ in pairs]
    if call.x.dtype != torch.bfloat16 or not all(map(_can_be_read, projections)):
        return {}
    tiles = {size: shape_of(projections[-1], size).strip_tiles(target) for size in STRIP_TOKENS}
    row_bits = max(bits_of(projection) * projection.in_features for projection in projections)
    return {size: own for size, own in tiles.items() if own.rows and row_bits <= _MOST_STEPS * own.warps * _WARP_BITS}


def _can_be_read(projection: Projection) -> bool:
    """A format with a matvec may take unquantised inputs. A warp's step must then lie in one of its blocks."""
    format = projection._format
    has_whole_blocks = (format.max_block_k or _WARP_BITS) * bits_of(projection) >= _WARP_BITS
    takes_floats = format.has_matvec and has_whole_blocks and has_fast_rows(projection.weight)
    return projection.in_features % _PIECE == 0 and (format.packed or takes_floats)


def add_strips(pipeline: Pipeline, call: LinearCall, pairs: Pairs, size: int, tiles: StripTiles) -> None:
    target, inputs = pipeline.target, pairs[0][0].in_features
    x = add_copies(pipeline, call, [None], inputs)[None]
    matrices: list[MatrixArgs] = []
    for projection, out in pairs:
        block_k = tiles.warps * _WARP_BITS // bits_of(projection)
        loop = {"BLOCK_N": tiles.rows, "BLOCK_K": block_k, "STAGES": min(tiles.stages, ceil_div(inputs, block_k))}
        matrices.append(matrix_args(projection, out, target, matrices, 1, **loop))
    args = {"x": x, "matrices": tuple(matrices), "num_tokens": call.x.shape[0], "COUNT": len(matrices)}
    args |= {"TOKENS": size, "WARPS": tiles.warps, "PDL": target.supports_pdl}
    options: Any = {"wait": Wait.BEFORE_TRIGGER, "early": Early(weights=weights_of(matrices))}
    pipeline.add(Launch(linear_strips, (matrices[-1].PID_END.value,), args, tiles.warps, **options))
