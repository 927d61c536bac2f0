"""These regimes serve `moe_block` on a GPU, and fuse several stages into each launch of `moe/block/stages.py`.

A shared expert runs in one of three ways. If it differs from the routed experts only in its address, it is listed among
them as expert -1. Otherwise its programs come first in the grids of their matmuls, or else it has launches of its own.
"""

from dataclasses import replace

from tilestep._core.intmath import ceil_div
from tilestep._runtime.target import Target
from tilestep.moe.block.stages import add_down_matmul, add_prepare, add_up_matmul, new_buffers, new_counters
from tilestep.moe.gpu.stages import GpuPipeline
from tilestep.moe.operands import Layer, PlannedExperts
from tilestep.moe.tiles import size_class

DECODE_TOKENS = 8
# A shared expert is in the routed experts' grids up to this many tokens. It must take their warps, and adds to their
# registers and shared memory, which would cost a larger batch more than launches of its own.
_ONE_GRID_TOKENS = 64
_ONE_GRID_TOKENS_IN_NARROW_TILES = 256  # Beside tiles of up to 32 routes, its own are as small, and so cost little.


def plan_decode(pipeline: GpuPipeline, layer: Layer) -> None:
    """Three launches follow the router's matmul: the first also takes the top-k, and the last also combines."""
    layer = _with_shared_listed(layer.with_gate_scratch(pipeline))
    shared = _shared_in_one_grid(layer, pipeline.target)
    counters = new_counters(pipeline, layer, shared, ceil_div(layer.x.columns, layer.routed.tiles.down_block_n))
    prepared = add_prepare(pipeline, layer, counters, fuse_select=True)
    buffers = new_buffers(pipeline, layer, prepared, shared)
    combine = pipeline.final_launch(layer, prepared.grouping, buffers[-1].y, buffers[0].y if shared else None)
    add_up_matmul(pipeline, buffers, counters)
    add_down_matmul(pipeline, buffers, counters, combine, layer.routes.tokens)


def plan_batch(pipeline: GpuPipeline, layer: Layer) -> None:
    """The top-k and the combine would be too much for a few programs of another launch, and so have their own."""
    layer = _with_shared_listed(layer.with_gate_scratch(pipeline))
    shared, shared_y = _shared_in_one_grid(layer, pipeline.target), None
    counters = new_counters(pipeline, layer, shared)
    prepared = add_prepare(pipeline, layer, counters)
    if layer.shared and not shared:
        shared_y = pipeline.run_shared(prepared.shared_inputs, layer.routes.tokens, layer.shared, layer.x.pointer.dtype)
    buffers = new_buffers(pipeline, layer, prepared, shared)
    add_up_matmul(pipeline, buffers, counters)
    add_down_matmul(pipeline, buffers, counters)
    pipeline.add(pipeline.final_launch(layer, prepared.grouping, buffers[-1].y, buffers[0].y if shared else shared_y))


def plan_prefill(pipeline: GpuPipeline, layer: Layer) -> None:
    """Both matmuls are `moe_prefill_matmul`, which quantises its own results, so no counter has to be zeroed."""
    layer = _with_shared_listed(layer.with_gate_scratch(pipeline))
    shared, tokens, dtype = layer.shared, layer.routes.tokens, layer.x.pointer.dtype
    prepared = add_prepare(pipeline, layer, new_counters(pipeline, layer, None)._replace(total=0))
    shared_y = pipeline.run_shared(prepared.shared_inputs, tokens, shared, dtype) if shared else None
    y = pipeline.run_experts(prepared.inputs, prepared.grouping, layer.routed, dtype)
    pipeline.add(pipeline.final_launch(layer, prepared.grouping, y, shared_y))


def _with_shared_listed(layer: Layer) -> Layer:
    listed = layer.shared and layer.routed.with_shared(layer.shared)
    return layer._replace(routed=listed, shared=None) if listed else layer


def _shared_in_one_grid(layer: Layer, target: Target) -> PlannedExperts | None:
    """Return the shared expert with tiles for the routed experts' grids, or None if it does not run in those."""
    routes, routed, shared, tokens = layer.routes, layer.routed, layer.shared, size_class(layer.routes.tokens)
    if not shared or tokens > (_ONE_GRID_TOKENS if routed.tiles.block_m > 32 else _ONE_GRID_TOKENS_IN_NARROW_TILES):
        return None
    if shared.format == routed.format:
        return replace(shared, tiles=routed.tiles)
    tiles = PlannedExperts.of(shared.weights, shared.activation, tokens, routes.top_k, routes.map_size, target).tiles
    common = {name: getattr(routed.tiles, name) for name in ("up_warps", "down_warps", "down_block_n")}
    if tokens > DECODE_TOKENS:  # Every program gets the shared memory that the larger of the two matmuls needs.
        common |= {"up_block_k_bytes": 128, "up_stages": 4 if tiles.block_m <= 16 else 3, "down_stages": 2}
    return replace(shared, tiles=replace(tiles, **common))
