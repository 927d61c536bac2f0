"""Turning a call into launches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Early, Launch, Wait, pointer
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import rows_of
from tilestep._runtime.target import Target
from tilestep.formats.fp8 import BLOCK_SIDES
from tilestep.formats.matmul.tiles import MatmulShape, MatmulTiles, WantedTiles
from tilestep.linear.arguments import LinearCall
from tilestep.linear.gpu import kernel_project as kernels
from tilestep.linear.gpu.inputs import Copy, add_copies, norm_launch, norm_of
from tilestep.linear.gpu.matrices import MatrixArgs, Pairs, bits_of, matrix_args, shape_of, weights_of
from tilestep.linear.gpu.strips import add_strips, strip_sizes
from tilestep.linear.projection import Projection
from tilestep.linear.tiles import BLOCK_TOKENS, suits_matvec

_SPLIT_UNIT = 256  # A split has a multiple of this many inputs, and so whole blocks of scales.
_SUM_BLOCK = 512
_FEW_TOKENS_WARPS = 8


def plan(call: LinearCall, target: Target) -> Pipeline:
    """Plan the call, and compile the other size classes too, so that no later batch compiles while serving."""
    # The small matrices go first, so that their programs are not the last to end.
    pairs = sorted(zip(call.projections.each, call.outputs, strict=False), key=lambda pair: pair[0].out_features)
    for projection, _ in pairs:
        projection._format.check_target(target)
    new_pipeline = partial(Pipeline, target, call.x.device, call.static_weights)
    if not pairs:
        pipeline = new_pipeline()
        pipeline.add(norm_launch(call, [Copy(*rows_of(call.out))], target, Wait.BEFORE_TRIGGER))
        return pipeline
    pipelines: dict[int, Pipeline] = defaultdict(new_pipeline)  # By the most tokens that each takes.
    takes_floats = all(projection._format.has_matvec for projection, _ in pairs) and not call.swiglu
    strips = strip_sizes(call, pairs, target)
    if takes_floats and suits_matvec(exact(call.x.shape[1]), has_strips=bool(strips)):
        pipelines[1].add(_matvec_launch(call, _gated(pipelines[1], call), pairs, target))
    for size, tiles in strips.items():
        add_strips(pipelines[size], call, pairs, size, tiles)
    for size in _few_tokens_sizes(call, pairs, target) if takes_floats else ():
        if size not in pipelines:
            pipelines[size].add(_few_tokens_launch(call, _gated(pipelines[size], call), *pairs[0], size, target))
    for size in BLOCK_TOKENS:
        if size not in pipelines:
            _add_matmul(pipelines[size], call, pairs, size)
    *smaller, largest = sorted(pipelines)
    chosen = pipelines[next((size for size in smaller if 0 < call.x.shape[0] <= size), largest)]
    chosen.variants += [launch for pipeline in pipelines.values() for launch in pipeline.launches]
    return chosen


def _gated(pipeline: Pipeline, call: LinearCall) -> Copy:
    """x, after any gate. That is a launch of its own, since each program would repeat a sigmoid for every input."""
    if call.gate is None:
        return Copy(*rows_of(call.x))
    return add_copies(pipeline, call, [None], exact(call.x.shape[1]))[None]


def _matvec_launch(call: LinearCall, x: Copy, pairs: Pairs, target: Target) -> Launch:
    tiles, hidden = shape_of(pairs[-1][0], 1).matvec_tiles(target), exact(call.x.shape[1])
    block = next_pow2(hidden)
    matrices: list[MatrixArgs] = []
    for projection, out in pairs:
        rows = min(max(8 * tiles.weight_bytes // (bits_of(projection) * block), 1), min(BLOCK_SIDES))
        matrices.append(matrix_args(projection, out, target, matrices, 1, BLOCK_N=rows, BLOCK_K=block))
    norm = norm_of(call)._replace(x_ptr=x.ptr, x_stride=x.stride)
    args = {"norm": norm, "matrices": tuple(matrices), "COUNT": len(matrices), "PDL": target.supports_pdl}
    early = Early(weights=(pointer(call.norm_weight), *weights_of(matrices)))
    grid = (matrices[-1].PID_END.value,)
    return Launch(kernels.linear_matvec, grid, args, tiles.warps, wait=Wait.BEFORE_TRIGGER, early=early, fuses=True)


def _few_tokens_sizes(call: LinearCall, pairs: Pairs, target: Target) -> Sequence[int]:
    if len(pairs) > 1 or call.residual is not None or call.norm_weight is not None or call.x.element_size() > 2:
        return ()
    return shape_of(pairs[0][0], 1).few_tokens_sizes(pairs[0][0]._format, target)


def _few_tokens_launch(
    call: LinearCall, x: Copy, projection: Projection, out: Tensor, block_m: int, target: Target
) -> Launch:
    block_k = next_pow2(projection.in_features)
    matrix = matrix_args(projection, out, target, (), 1, BLOCK_N=16, BLOCK_K=block_k)
    runs = max(block_k // (projection._format.max_block_k or 128), _FEW_TOKENS_WARPS)
    args = {"inputs": x, "matrix": matrix, "num_tokens": call.x.shape[0], "BLOCK_M": block_m}
    args |= {"RUNS": runs, "PDL": target.supports_pdl}
    grid, early = (matrix.PID_END.value,), Early(weights=weights_of([matrix]))
    return Launch(kernels.linear_few_tokens, grid, args, _FEW_TOKENS_WARPS, wait=Wait.BEFORE_TRIGGER, early=early)


def _add_matmul(pipeline: Pipeline, call: LinearCall, pairs: Pairs, block_m: int) -> None:
    target, tokens = pipeline.target, call.x.shape[0]
    largest, formats = pairs[-1][0], [each._format.inputs for each, _ in pairs]
    n, k = largest.out_features, largest.in_features
    copies = add_copies(pipeline, call, formats, k)
    tiles = shape_of(largest, block_m).matmul_tiles(target)
    splits = math.gcd(tiles.splits, k // _SPLIT_UNIT) if k % _SPLIT_UNIT == 0 else 1
    in_cluster = tiles.in_cluster and 1 < splits <= target.largest_cluster
    splits = splits if in_cluster or len(pairs) == 1 else 1
    wanted = WantedTiles(block_m, tiles.block_n, tiles.block_k_bytes, tiles.warps, tiles.stages)
    if tiles.even_bytes:
        wanted = largest._format.projection_tiles(wanted)
    rows_in_all = splits * sum(each.out_features for each, _ in pairs)
    prefetched = tiles.prefetch_mib * 2**20 // rows_in_all if target.supports_pdl else 0
    matrices: list[MatrixArgs] = []
    for projection, out in pairs:
        format, bits = projection._format, bits_of(projection)
        input_bits = format.input_bits(format.inputs.dtype if format.inputs else call.x.dtype)
        shape = MatmulShape(projection.out_features, k // splits, bits, input_bits, format.max_block_k)
        wider = max(bits // bits_of(largest), 1) if tiles.even_bytes else 1
        own = wanted._replace(block_n=max(wanted.block_n // wider, 16), block_k_bytes=wanted.block_k_bytes * wider)
        fit = MatmulTiles.fit(format.projection_tiles(own), shape, target)
        columns = min(8 * prefetched // bits, next_pow2(shape.k))
        unroll, prefetch = fit.unroll if fit.unroll > 1 else None, columns and floor_pow2(columns)
        loop = {"BLOCK_K": fit.block_k, "STAGES": fit.stages, "UNROLL": unroll, "PREFETCH": prefetch}
        matrices.append(matrix_args(projection, out, target, matrices, splits, BLOCK_N=fit.block_n, **loop))
    last, common = matrices[-1], {"SPLITS": splits, "PDL": target.supports_pdl}
    totals = tuple(Copy(matrix.out_ptr, matrix.out_stride) for matrix in matrices)
    for index, matrix in enumerate(matrices if splits > 1 else ()):
        sums = pipeline.scratch(torch.float32, tokens * splits * matrix.N.value)
        matrices[index] = matrix._replace(out_ptr=sums, out_stride=matrix.N)
    args = {
        "inputs": tuple(copies[each] for each in formats),
        "matrices": tuple(matrices),
        "num_tokens": tokens,
        "COUNT": len(matrices),
        "PROGRAMS": last.PID_END.value,
        "BLOCK_M": block_m,
    }
    options: Any = {"warps": tiles.warps, "wait": Wait.BEFORE_TRIGGER, "early": Early(weights=weights_of(matrices))}
    if in_cluster:
        args |= {"totals": totals, "PTX": target.has_ptx}
        grid = (ceil_div(tokens, block_m) * last.PID_END.value,)
        pipeline.add(Launch(kernels.linear_matmul_cluster, grid, args | common, cluster=splits, **options))
        return
    grid = (ceil_div(tokens, block_m) * (splits * last.PID_END.value),)
    pipeline.add(Launch(kernels.linear_matmul, grid, args | common, **options))
    if splits > 1:
        args = {"sums_ptr": matrices[-1].out_ptr, **last._asdict(), "N": n, "BLOCK": _SUM_BLOCK}
        grid = (tokens * ceil_div(n, _SUM_BLOCK),)
        pipeline.add(Launch(kernels.linear_matmul_sum, grid, args | common, wait=Wait.BEFORE_TRIGGER))
