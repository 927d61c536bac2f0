"""A block's experts on a GPU. These are `fused_moe`'s stages, folded into fewer launches.

router_logits
router_select        up to FEW_TOKENS, inside the next launch
moe_block_prepare    grouping, the shared expert's gate and Q(x); over 512 routes, two more launches follow
moe_block_matmul     w13 of the shared and the routed experts, and Q(h)
moe_block_matmul     w2 of both
moe_combine          up to FEW_TOKENS, inside the launch before
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Early, Launch, Pointer, nested, step
from tilestep.moe.arguments import BlockCall
from tilestep.moe.block.kernel_block import combine_when_last, moe_block_matmul, moe_block_prepare, requantize_when_last
from tilestep.moe.common.kernel_combine import sum_routes
from tilestep.moe.gpu.kernel_matmul import moe_matmul
from tilestep.moe.gpu.kernel_routing import COUNTER_STRIDE, list_shared_route, moe_prepare, quantize_token
from tilestep.moe.gpu.stages import GpuPipeline
from tilestep.moe.launcher import Layer
from tilestep.moe.operands import Grouping, PlannedExperts, Routes, Rows, Strided
from tilestep.moe.router.kernel_logits import gate_token
from tilestep.moe.router.kernel_select import router_select
from tilestep.moe.tiles import max_token_tiles, row_block, size_class

FEW_TOKENS = 16
# A shared expert of another format or width joins the routed ones' launches up to this many tokens. It must take their
# warps, and adds to their registers and shared memory, which would cost a larger batch more than launches of its own.
MIXED_TOKENS = 64
_MIXED_TOKENS_IN_NARROW_TILES = 256  # Beside tiles of up to 32 routes, its own are as small, and so cost little.


class _Branch(NamedTuple):
    """The routed experts or the shared one, and what their two matmuls read and write."""

    experts: PlannedExperts
    grouping: Grouping
    inputs: Rows
    h: Rows
    quantized_h: Rows | None
    y: Rows


class _Counters(NamedTuple):
    """The counters of arrivals: one for each of the first matmul's tiles, and then one for each block of columns."""

    pointer: Pointer
    tiles: int
    total: int


def add_fused_experts(
    pipeline: GpuPipeline,
    call: BlockCall,
    layer: Layer,
    topk_weights: Strided,
    shared_weight: Strided | None,
    select: Launch,
    gate: Launch | None,
) -> None:
    """`select` and `gate` are the launches that would fill the routes and `shared_weight`."""
    (routes, routed, shared), x, dtype = layer, Rows.of(call.x), call.x.dtype
    tokens, few = routes.tokens, size_class(routes.tokens) <= FEW_TOKENS
    if together := shared and routed.with_shared(shared):
        routed, shared = together, None
    prefill = pipeline.takes_prefill_kernel(routed) and not few
    rider = None if prefill else shared and _with_tiles_to_ride(shared, layer, pipeline)
    counters = _new_counters(pipeline, routes, routed, rider, few)
    own_format = shared.format.inputs if shared and shared.format.inputs != routed.format.inputs else None
    own_inputs = own_format and pipeline.quantized_rows(own_format, tokens, x.columns)

    def extend(prepare: Launch) -> Launch:
        warps = max(size_class(tokens), prepare.warps) if few else prepare.warps
        every_token = {"ROWS": max(size_class(tokens), warps), "PDL": False}  # No token has two warps.
        args = {
            "prepare": nested(moe_prepare, {**prepare.args, "PDL": False}),
            "select": step(router_select, {**select.args, **every_token} if few else None),
            "gate": step(gate_token, gate.args if gate else None),
            "quantize_for_shared": step(
                quantize_token, pipeline.token_args(shared, x, own_inputs) if shared and own_inputs else None
            ),
            "list_shared": step(
                list_shared_route, {**prepare.args, "BLOCK_M": routed.tiles.block_m} if together else None
            ),
            "arrivals_ptr": counters.pointer,
            "num_counters": 0 if prefill else counters.total,
            "PDL": pipeline.target.supports_pdl,
        }
        grid = (1 + tokens,) if gate or own_inputs or together else prepare.grid
        return replace(prepare, kernel=moe_block_prepare, grid=grid, args=args, warps=warps)

    if not few:
        pipeline.add(select)
    grouping, inputs = pipeline.group(routes, routed, Strided.optional(call.counts), x, extend)
    shared_inputs = own_inputs or (inputs if shared and shared.format.inputs else None) or x
    shared_y = pipeline.run_shared(shared_inputs, tokens, shared, dtype) if shared and not rider else None

    def combine(y: Rows, shared_y: Rows | None) -> Launch:
        shared_y = y.from_row(grouping.num_routes) if together else shared_y
        rest = (tokens, routes.top_k), Rows.of(call.out), shared_y, routes.mask, shared_weight
        return pipeline.combine_launch(y, grouping.route_experts, topk_weights, *rest)

    if prefill:
        pipeline.add(combine(pipeline.run_experts(inputs or x, grouping, routed, dtype), shared_y))
        return
    branches = [_new_branch(pipeline, routed, grouping, inputs or x, dtype)]
    if rider:
        branches.insert(
            0, _new_branch(pipeline, rider, pipeline.one_group(tokens, rider.tiles.block_m), shared_inputs, dtype)
        )
    last = combine(branches[-1].y, branches[0].y if rider else shared_y)
    _add_first_matmul(pipeline, branches, counters)
    _add_second_matmul(pipeline, branches, counters, last if few else None, tokens)
    if not few:
        pipeline.add(last)


def _with_tiles_to_ride(shared: PlannedExperts, layer: Layer, pipeline: GpuPipeline) -> PlannedExperts | None:
    """The shared expert with tiles for the routed ones' launches, or None if it is to have its own."""
    routes, routed = layer.routes, layer.routed
    if size_class(routes.tokens) > (MIXED_TOKENS if routed.tiles.block_m > 32 else _MIXED_TOKENS_IN_NARROW_TILES):
        return None
    if shared.format == routed.format:
        return replace(shared, tiles=routed.tiles)
    sizes = (routes.tokens, routes.top_k, routes.map_size)
    tiles = PlannedExperts.of(shared.weights, shared.activation, *sizes, pipeline.target).tiles
    common = {name: getattr(routed.tiles, name) for name in ("up_warps", "down_warps", "down_block_n")}
    if size_class(routes.tokens) >= FEW_TOKENS:  # Every program gets the shared memory that the larger branch needs.
        common |= {"up_block_k_bytes": 128, "up_stages": 4 if tiles.block_m <= 16 else 3, "down_stages": 2}
    return replace(shared, tiles=replace(tiles, **common))


def _new_counters(
    pipeline: GpuPipeline, routes: Routes, routed: PlannedExperts, rider: PlannedExperts | None, few: bool
) -> _Counters:
    weights, tiles = routed.weights, routed.tiles
    all_tiles = max_token_tiles(routes.tokens * routes.top_k, weights.num_experts, tiles.block_m)
    if rider or routed.shared:
        all_tiles += ceil_div(routes.tokens, (rider or routed).tiles.block_m)
    count = all_tiles + (ceil_div(weights.hidden_size, tiles.down_block_n) if few else 0)
    return _Counters(pipeline.scratch(torch.int32, count * COUNTER_STRIDE.value), all_tiles, count)


def _new_branch(
    pipeline: GpuPipeline, experts: PlannedExperts, grouping: Grouping, inputs: Rows, dtype: torch.dtype
) -> _Branch:
    (h, y), format = pipeline.results_of(grouping, experts, dtype), experts.format.inputs
    quantized = format and pipeline.quantized_rows(format, grouping.all_routes, h.columns)
    return _Branch(experts, grouping, inputs, h, quantized, y)


def _add_first_matmul(pipeline: GpuPipeline, branches: list[_Branch], counters: _Counters) -> None:
    matmuls = _in_one_grid([pipeline.matmul_launch(b.inputs, b.grouping, b.experts, "w13", b.h) for b in branches])
    programs, first_counter = [], 0
    for (experts, grouping, _, h, quantized, _), matmul in zip(branches, matmuls, strict=True):
        args = None
        if quantized and experts.format.inputs:
            block = row_block(h.columns)
            args = {
                **matmul.args,
                "arrivals_ptr": counters.pointer,
                "first_counter": first_counter,
                "quantized_ptr": quantized.pointer,
                "scales_ptr": quantized.scales,
                "GROUP_SIZE": experts.format.inputs.group_size,
                "ROWS": min(
                    max(1024 * matmul.warps // block, 1),
                    experts.tiles.block_m,
                    size_class(grouping.num_routes // grouping.top_k),
                ),
                "BLOCK": block,
                "DISCARD": h.discard,
            }
        programs.append(
            (nested(moe_matmul, matmul.args), step(requantize_when_last, args), step(combine_when_last, None))
        )
        first_counter += grouping.max_tiles
    _add_together(pipeline, matmuls, programs)


def _add_second_matmul(
    pipeline: GpuPipeline, branches: list[_Branch], counters: _Counters, combine: Launch | None, tokens: int
) -> None:
    matmuls = _in_one_grid(
        [pipeline.matmul_launch(b.quantized_h or b.h, b.grouping, b.experts, "w2", b.y) for b in branches]
    )
    args = combine and {
        "combine": nested(sum_routes, combine.args),
        "arrivals_ptr": counters.pointer,
        "first_counter": counters.tiles,
        "all_tiles": counters.tiles,
        "num_tokens": tokens,
        "TOKENS_BLOCK": size_class(tokens),
    }
    programs = [
        (
            nested(moe_matmul, matmul.args),
            step(requantize_when_last, None),
            step(combine_when_last, {**matmul.args, **args} if args else None),
        )
        for matmul in matmuls
    ]
    _add_together(pipeline, matmuls, programs)


def _in_one_grid(matmuls: list[Launch]) -> list[Launch]:
    """The shared expert's matmul, if there is one, and then the routed ones', each with its own pipelining."""
    *shared, routed = matmuls
    if not shared:
        return matmuls
    own_stages = {} if shared[0].stages == routed.stages else {"LOOP_STAGES": shared[0].stages}
    return [
        replace(shared[0], args={**shared[0].args, **own_stages}),
        replace(routed, args={**routed.args, "first_program": shared[0].grid[0]}),
    ]


def _add_together(pipeline: GpuPipeline, matmuls: list[Launch], programs: list[Any]) -> None:
    routed, shared_programs = matmuls[-1], matmuls[-1].args["first_program"]
    args = {"routed": programs[-1], "shared": programs[0] if programs[1:] else None, "shared_programs": shared_programs}
    grid = (sum(matmul.grid[0] for matmul in matmuls),)
    early = Early._make(zip(*(matmul.early for matmul in matmuls), strict=True))
    pipeline.add(replace(routed, kernel=moe_block_matmul, grid=grid, args=args, early=early))
