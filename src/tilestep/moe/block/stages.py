"""These stages launch the kernels of `kernel_block.py`, each of which does the work of several plain stages."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Early, Fixed, Launch, OptionalCall, Pointer, nested
from tilestep.moe.block.kernel_block import combine_when_last, moe_block_matmul, moe_block_prepare, requantize_when_last
from tilestep.moe.common.kernel_combine import sum_routes
from tilestep.moe.gpu.kernel_matmul import moe_matmul
from tilestep.moe.gpu.kernel_routing import COUNTER_STRIDE, list_shared_routes, moe_prepare, quantize_token
from tilestep.moe.gpu.stages import GpuPipeline, token_args
from tilestep.moe.operands import Grouping, Layer, PlannedExperts, Rows
from tilestep.moe.router.kernel_logits import gate_token
from tilestep.moe.router.kernel_select import router_select
from tilestep.moe.tiles import max_token_tiles, row_block, size_class

_LISTED_TOKENS = 256


class Counters(NamedTuple):
    """Programs count their arrivals here: for each tile of the first matmul, and then for each block of columns."""

    pointer: Pointer
    tiles: int
    total: int


class Prepared(NamedTuple):
    """`add_prepare` leaves the grouped routes, and x as the routed experts and the shared one take it."""

    grouping: Grouping
    inputs: Rows
    shared_inputs: Rows


class Buffers(NamedTuple):
    """The two matmuls of the routed experts, or of the shared one, read and write these rows."""

    experts: PlannedExperts
    grouping: Grouping
    inputs: Rows
    h: Rows
    quantized_h: Rows | None
    y: Rows


def new_counters(pipeline: GpuPipeline, layer: Layer, shared: PlannedExperts | None, columns: int = 0) -> Counters:
    """Allocate the counters. `shared` runs in the routed experts' grids, and `columns` counts the combine's blocks."""
    routes, routed = layer.routes, layer.routed
    tiles = max_token_tiles(routes.tokens * routes.top_k, routed.weights.num_experts, routed.tiles.block_m)
    if shared or routed.shared:
        tiles += ceil_div(routes.tokens, (shared or routed).tiles.block_m)
    return Counters(pipeline.scratch(torch.int32, (tiles + columns) * COUNTER_STRIDE.value), tiles, tiles + columns)


def add_prepare(pipeline: GpuPipeline, layer: Layer, counters: Counters, fuse_select: bool = False) -> Prepared:
    """Take the top-k, group the routes, gate the shared expert, quantise x and zero the counters.

    The top-k is a launch of its own unless `fuse_select` is set. Above 512 routes, the grouping takes two more.
    """
    x, tokens, routed, shared = layer.x, layer.routes.tokens, layer.routed, layer.shared
    format, own_inputs, quantize, gate = shared and shared.format.inputs, None, None, None
    if shared and format and format != routed.format.inputs:
        own_inputs = pipeline.quantized_rows(format, tokens, x.columns)
        quantize = nested(quantize_token, {"args": token_args(shared, x, own_inputs)}, leave=["token"])
    if layer.shared_gate is not None:
        gate = nested(gate_token, layer.gate_args(), leave=["token"])

    def fuse(prepare: Launch) -> Launch:
        warps, select, list_shared = prepare.warps, None, None
        if fuse_select:  # One program takes every token, and no token has two warps.
            warps = max(size_class(tokens), warps)
            select = nested(router_select, {"BLOCK_M": warps, "PDL": False}, inherit=layer.select)
        if routed.shared:
            lists = {name: getattr(prepare.args["out"], name) for name in ("tiles_ptr", "tile_routes_ptr", "max_tiles")}
            sizes = {"TOP_K": layer.routes.top_k, "BLOCK_M": routed.tiles.block_m, "BLOCK": _LISTED_TOKENS}
            list_shared = nested(list_shared_routes, {**lists, **sizes}, inherit=prepare, leave=["program"])
        args = {
            "prepare": nested(moe_prepare, {"PDL": False}, inherit=prepare),
            "select": OptionalCall.of(select),
            "gate": OptionalCall.of(gate),
            "quantize_for_shared": OptionalCall.of(quantize),
            "list_shared": OptionalCall.of(list_shared),
            "arrivals_ptr": counters.pointer,
            "num_counters": counters.total,
            "PDL": pipeline.target.supports_pdl,
        }
        is_by_token = gate or quantize or (routed.format.inputs and not layer.quantized)
        grid = (1 + (tokens if is_by_token else ceil_div(tokens, _LISTED_TOKENS) if list_shared else 0),)
        return replace(prepare, kernel=moe_block_prepare, grid=grid, args=args, warps=warps)

    if layer.select and not fuse_select:
        pipeline.add(layer.select)
    grouping, quantized = pipeline.group(layer.routes, routed, layer.counts, None if layer.quantized else x, fuse)
    quantized = quantized or layer.quantized
    return Prepared(grouping, quantized or x, own_inputs or (quantized if format else None) or x)


def new_buffers(pipeline: GpuPipeline, layer: Layer, given: Prepared, shared: PlannedExperts | None) -> list[Buffers]:
    """Allocate the buffers of the experts that run in one grid, and return them in its order: any `shared` is first."""

    def allocate(experts: PlannedExperts, grouping: Grouping, inputs: Rows) -> Buffers:
        (h, y), format = pipeline.results_of(grouping, experts, layer.x.pointer.dtype), experts.format.inputs
        quantized = format and pipeline.quantized_rows(format, grouping.all_routes, h.columns)
        return Buffers(experts, grouping, inputs, h, quantized, y)

    routed = allocate(layer.routed, given.grouping, given.inputs)
    if not shared:
        return [routed]
    return [
        allocate(shared, pipeline.one_group(layer.routes.tokens, shared.tiles.block_m), given.shared_inputs),
        routed,
    ]


def add_up_matmul(pipeline: GpuPipeline, buffers: list[Buffers], counters: Counters) -> None:
    """Multiply by w13 and activate. If the experts quantise their inputs, a tile's last program quantises its rows."""
    matmuls = _in_one_grid([pipeline.matmul_launch(b.inputs, b.grouping, b.experts, "w13", b.h) for b in buffers])
    programs, first_counter = [], 0
    for (experts, grouping, _, h, quantized, _), matmul in zip(buffers, matmuls, strict=True):
        requantize = None
        if quantized and experts.format.inputs:
            block, tokens = row_block(h.columns), size_class(grouping.num_routes // grouping.top_k)
            args = {
                "arrivals_ptr": counters.pointer,
                "first_counter": first_counter,
                "quantized_ptr": quantized.pointer,
                "scales_ptr": quantized.scales,
                "GROUP_SIZE": experts.format.inputs.group_size,
                "CHUNK_M": min(max(1024 * matmul.warps // block, 1), experts.tiles.block_m, tokens),
                "BLOCK": block,
                "DISCARD": h.discard,
            }
            requantize = nested(requantize_when_last, args, inherit=matmul)
        programs.append(_program(matmul, requantize, None))
        first_counter += grouping.max_tiles
    _add_as_one_launch(pipeline, matmuls, programs)


def add_down_matmul(
    pipeline: GpuPipeline, buffers: list[Buffers], counters: Counters, combine: Launch | None = None, tokens: int = 0
) -> None:
    """Multiply by w2. With a `combine`, the last program of each block of columns runs that for all the `tokens`."""
    matmuls = _in_one_grid(
        [pipeline.matmul_launch(b.quantized_h or b.h, b.grouping, b.experts, "w2", b.y) for b in buffers]
    )
    args = combine and {
        "combine": nested(sum_routes, {}, inherit=combine, leave=["token", "columns"]),
        "arrivals_ptr": counters.pointer,
        "first_counter": counters.tiles,
        "all_tiles": counters.tiles,
        "num_tokens": tokens,
        "TOKENS_BLOCK": size_class(tokens),
    }
    programs = [_program(one, None, nested(combine_when_last, args, inherit=one) if args else None) for one in matmuls]
    _add_as_one_launch(pipeline, matmuls, programs)


def _program(matmul: Launch, requantize: Any, combine: Any) -> tuple[Any, ...]:
    return nested(moe_matmul, matmul.args), OptionalCall.of(requantize), OptionalCall.of(combine)


def _in_one_grid(matmuls: list[Launch]) -> list[Launch]:
    """Put the routed experts' programs after any of the shared expert's. Each matmul keeps its own pipelining."""
    *shared, routed = matmuls
    if not shared:
        return matmuls
    loop = shared[0].args["loop"]
    if shared[0].stages != routed.stages:
        loop = loop._replace(LOOP_STAGES=Fixed(shared[0].stages))
    return [
        replace(shared[0], args={**shared[0].args, "loop": loop}),
        replace(routed, args={**routed.args, "first_program": shared[0].grid[0]}),
    ]


def _add_as_one_launch(pipeline: GpuPipeline, matmuls: list[Launch], programs: list[Any]) -> None:
    routed, shared_programs = matmuls[-1], matmuls[-1].args["first_program"]
    args = {"routed": programs[-1], "shared": programs[0] if programs[1:] else None, "shared_programs": shared_programs}
    grid = (sum(matmul.grid[0] for matmul in matmuls),)
    early = Early._make(zip(*(matmul.early for matmul in matmuls), strict=True))
    pipeline.add(replace(routed, kernel=moe_block_matmul, grid=grid, args=args, early=early))
