"""This regime serves a few tokens on a GPU in two launches, with no grouping and no quantising."""

from collections import namedtuple
from typing import Any, NamedTuple

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._runtime.launch import VARIES, Early, Fixed, Launch, OptionalCall, Pointer, Wait, nested
from tilestep._runtime.target import Target
from tilestep.formats.matmul.operands import WeightArgs
from tilestep.moe.matvec.kernel_matvec import moe_matvec_down, moe_matvec_up
from tilestep.moe.matvec.tiles import MatvecShape, choose_tiles
from tilestep.moe.operands import Layer, PlannedExperts, optional_vector
from tilestep.moe.router.kernel_select import choose_experts
from tilestep.moe.stages import MoePipeline

_FOLDED_EXPERTS = 256
_RESIDENT_PROGRAMS, _FOLDED_REGISTERS = 5, 96  # With so many registers, so many programs of four warps share a core.

# These are the fields of `RouteArgs`. The compiler's schedule depends on their order, and this one was timed.
_RouteArgs = namedtuple(
    "_RouteArgs",
    "ids_ptr token_stride slot_stride map_ptr map_stride map_size mask_ptr mask_stride num_routes NUM_EXPERTS TOP_K",
)


class _Matrix(NamedTuple):
    """A projection has N outputs, of which a program takes BLOCK_N. h has a row of fp32 for each route."""

    weights: WeightArgs
    h_ptr: Pointer
    N: Fixed
    K: Fixed
    BLOCK_K: Fixed
    BLOCK_N: Fixed


def suits_matvec(layer: Layer, target: Target) -> bool:
    def suits(experts: PlannedExperts, top_k: int, tokens: int) -> bool:
        weights = experts.weights
        if weights._layout.biased or not _shape_of(experts, top_k).suits(experts.format, tokens):
            return False
        parts = (*experts.weight_args("w13").parts, *experts.weight_args("w2").parts)
        return all(VARIES not in (part.row_stride.value, part.column_stride.value) for part in parts)

    routes, routed, shared = layer.routes, layer.routed, layer.shared
    return not target.ascend and suits(routed, routes.top_k, routes.tokens) and (not shared or suits(shared, 1, 1))


def _shape_of(experts: PlannedExperts, top_k: int) -> MatvecShape:
    return MatvecShape(experts.weights.hidden_size, experts.weights.intermediate_size, top_k, experts.bits)


def _folds_top_k(layer: Layer, up_rows: int, target: Target) -> bool:
    """Each program repeats the top-k, so that must be short, and they must all run at once."""
    select, routes = layer.select, layer.routes
    if select is None or select.args["SPLITS"] > 1 or select.args["GROUPS"] > 1 or routes.map_size > _FOLDED_EXPERTS:
        return False
    programs = (routes.top_k + 1) * ceil_div(layer.routed.weights.intermediate_size, up_rows)
    return programs <= _RESIDENT_PROGRAMS * target.cores and bool(routes.tokens == 1)


def plan_matvec(pipeline: MoePipeline, layer: Layer) -> None:
    """One launch multiplies each route by w13 and weights it, and another sums each token's products with w2."""
    x, routes, routed, shared, out = layer.x, layer.routes, layer.routed, layer.shared, layer.out
    target, tokens = pipeline.target, routes.tokens
    tiles, select = choose_tiles(_shape_of(routed, routes.top_k), target), None
    if layer.select and _folds_top_k(layer, tiles.up_rows, target):
        # A row for each warp keeps the token's reductions within one.
        select = nested(choose_experts, {"BLOCK_M": tiles.up_warps}, inherit=layer.select, leave=["job"])
    elif layer.select:
        pipeline.add(layer.select, writes=[routes.ids.pointer])

    def matrices(experts: PlannedExperts, count: int) -> tuple[_Matrix, _Matrix]:
        width = experts.weights.intermediate_size
        h = pipeline.scratch(torch.float32, count * width)
        up = _Matrix(
            experts.weight_args("w13"), h, *map(Fixed, (width, x.columns, next_pow2(x.columns), tiles.up_rows))
        )
        return up, _Matrix(
            experts.weight_args("w2"), h, *map(Fixed, (x.columns, width, next_pow2(width), tiles.down_rows))
        )

    (up, down), (shared_up, shared_down) = matrices(routed, tokens * routes.top_k), (None, None)
    programs = 1 + tokens * routes.top_k * ceil_div(routed.weights.intermediate_size, tiles.up_rows)
    if shared:
        shared_up, shared_down = matrices(shared, tokens)
        programs += tokens * ceil_div(shared.weights.intermediate_size, tiles.up_rows)
    counts, counts_stride = optional_vector(pipeline, layer.counts, torch.int64)
    args = {
        "routes": _RouteArgs(**routes.args(pipeline, routed.weights.num_experts)._asdict()),
        **layer.gate_args(),  # They include x and any `shared_weight`.
        "select": OptionalCall.of(select),
        "topk_weights_ptr": layer.topk_weights.pointer,
        "token_stride": layer.topk_weights.strides[0],
        "slot_stride": layer.topk_weights.strides[1],
        "shared_weight_stride": layer.shared_weight and layer.shared_weight.strides[0],
        "counts_ptr": counts,
        "counts_stride": counts_stride,
        "out_ptr": out.pointer,
        "out_stride": out.stride_argument,
        "num_tokens": tokens,
        "limit": routed.activation.limit,
        "ACTIVATION": routed.activation.name,
        "FORMAT": routed.format.matmul_steps(target),
        "SHARED_FORMAT": shared and shared.format.matmul_steps(target),
        "PTX": target.has_ptx,
        "PDL": target.supports_pdl,
    }
    options: Any = {"wait": Wait.BEFORE_TRIGGER, "fuses": True}
    up_args, down_args = {**args, "routed": up, "shared": shared_up}, {**args, "routed": down, "shared": shared_down}
    early = Early(weights=shared_up and shared_up.weights)
    pipeline.add(
        Launch(
            moe_matvec_up,
            (programs,),
            up_args,
            tiles.up_warps,
            early=early,
            registers=_FOLDED_REGISTERS if select else None,
            **options,
        )
    )
    grid = (tokens * ceil_div(x.columns, tiles.down_rows),)
    indices, published = (None if select else routes.ids, routes.mask, routes.expert_map), routes.ids if select else ()
    early = Early(weights=(down.weights, shared_down and shared_down.weights), inputs=indices, racing=published)
    pipeline.add(Launch(moe_matvec_down, grid, down_args, tiles.down_warps, early=early, **options))
