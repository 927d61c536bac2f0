"""These stages are the GPU's own. They group routes into lists, and the rows of x stay where they are."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._runtime.launch import Early, Fixed, Launch, Pointer, Typed, Wait
from tilestep._runtime.target import Target
from tilestep.formats.matmul.moe_tiles import BLOCK_SIDE
from tilestep.formats.matmul.tiles import MatmulShape, MatmulTiles
from tilestep.moe.gpu.kernel_matmul import moe_matmul
from tilestep.moe.gpu.kernel_prefill import moe_prefill_matmul
from tilestep.moe.gpu.kernel_routing import COUNTER_STRIDE, moe_count, moe_place, moe_prepare
from tilestep.moe.gpu.operands import ListArgs, LoopArgs, TokenArgs
from tilestep.moe.operands import Grouping, PlannedExperts, Routes, Rows, Strided, optional_vector, suits_prefill_kernel
from tilestep.moe.stages import MoePipeline
from tilestep.moe.tiles import (
    ONE_PROGRAM_ROUTES,
    PAIRWISE_ROUTES,
    PREFILL_BLOCK_M,
    max_token_tiles,
    prefill_tiles,
    row_block,
    size_class,
)

_ROUTE_BLOCK = 128


@dataclass(frozen=True, eq=False)
class _TileList(Grouping):
    tiles: Pointer  # Each tile's expert and its number of routes.
    tile_routes: Pointer  # Each tile's routes.


def takes_prefill_kernel(experts: PlannedExperts, target: Target) -> bool:
    return experts.tiles.block_m >= PREFILL_BLOCK_M and suits_prefill_kernel(experts.weights, target)


def token_args(experts: PlannedExperts, x: Rows | None, quantized: Rows | None) -> TokenArgs:
    format, hidden = experts.format.inputs, experts.weights.hidden_size
    sizes = map(Fixed, (hidden, format.group_size if format else 0, row_block(hidden)))
    if x and quantized:
        return TokenArgs(x.pointer, quantized.pointer, quantized.scales, x.stride_argument, *sizes)
    return TokenArgs(None, None, None, 0, *sizes)


class GpuPipeline(MoePipeline):
    def group(
        self,
        routes: Routes,
        experts: PlannedExperts,
        counts: Strided | None,
        x: Rows | None = None,
        extend: Callable[[Launch], Launch] = lambda prepare: prepare,
    ) -> tuple[Grouping, Rows | None]:
        """`extend` may give the first launch more to do. It must list the routes of any `experts.shared`."""
        num_routes, num_experts = routes.tokens * routes.top_k, experts.weights.num_experts
        block_m = experts.tiles.block_m
        max_tiles = max_token_tiles(num_routes, num_experts, block_m)
        all_tiles = max_tiles + ceil_div(routes.tokens, block_m) if experts.shared else max_tiles
        route_experts, tiles, tile_routes = (
            self.scratch(torch.int32, size) for size in (num_routes, 2 * all_tiles, block_m * all_tiles)
        )
        # The choice goes by the size class, so that a class has one set of kernels.
        most_routes = size_class(routes.tokens) * routes.top_k
        pairwise, one_program = most_routes <= PAIRWISE_ROUTES, most_routes <= ONE_PROGRAM_ROUTES
        counts_ptr, counts_stride = optional_vector(self, counts, torch.int64)
        blocks = Fixed(next_pow2(num_experts)), Fixed(block_m)
        out = ListArgs(tiles, tile_routes, counts_ptr, Typed(max_tiles, "i32"), counts_stride, *blocks)
        args = {
            "batch": routes.args(self, num_experts),
            "out": out,
            "route_experts_ptr": route_experts,
            "counters_ptr": None if pairwise else self.scratch(torch.int32, num_experts * COUNTER_STRIDE.value),
            "positions_ptr": None if one_program else self.scratch(torch.int32, num_routes),
            "num_routes": num_routes,
            "NUM_EXPERTS": num_experts,
            "BLOCK": _ROUTE_BLOCK,
            "PDL": self.target.supports_pdl,
        }
        format = experts.format.inputs
        x = x if format else None
        quantized = self.quantized_rows(format, routes.tokens, x.columns) if format and x else None
        own = {
            "quantize": token_args(experts, x, quantized),
            "out": out if one_program else out._replace(BLOCK_M=Fixed(0)),  # Large batches then share one kernel.
            "MAX_ROUTES": max(next_pow2(most_routes), 16) if one_program else 0,
        }
        prepare = Launch(
            moe_prepare, (1 + (routes.tokens if x else 0),), {**args, **own}, warps=8, wait=Wait.BEFORE_TRIGGER
        )
        self.add(extend(prepare), writes=[route_experts, tiles, tile_routes] if one_program else [])
        if not one_program:
            grid = (ceil_div(num_routes, _ROUTE_BLOCK),)
            self.add(Launch(moe_count, grid, args, wait=Wait.BEFORE_TRIGGER), writes=[route_experts])
            self.add(Launch(moe_place, grid, args, wait=Wait.BEFORE_TRIGGER), writes=[tiles, tile_routes])
        shared_routes = routes.tokens if experts.shared else None
        lists = (route_experts, tiles, tile_routes)
        return _TileList(num_routes, routes.top_k, all_tiles, *lists, shared_routes=shared_routes), quantized

    def run_experts(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, dtype: torch.dtype, out: Rows | None = None
    ) -> Rows:
        format, weights = experts.format.inputs, experts.weights
        if not (format and takes_prefill_kernel(experts, self.target)) or (out and out.shifts):
            return super().run_experts(inputs, grouping, experts, dtype, out)
        h = self.quantized_rows(format, grouping.all_routes, weights.intermediate_size)
        y = out or self.scratch_rows(dtype, grouping.all_routes, weights.hidden_size)
        self.add(self._prefill_launch(inputs, grouping, experts, "w13", h))
        self.add(self._prefill_launch(h, grouping, experts, "w2", y))
        return y

    def _prefill_launch(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows
    ) -> Launch:
        is_up, tiles = projection == "w13", experts.tiles
        pairs = out.columns // (BLOCK_SIDE if is_up else 2 * BLOCK_SIDE)
        each, warps, stages = prefill_tiles(tiles, is_up, pairs, self.target)
        args = {
            **self.matmul_launch(inputs, grouping, experts, projection, out).args,
            "out_scales_ptr": out.scales,
            "N_BLOCKS": pairs // each,
            "K": inputs.columns,
            "steps": inputs.columns // BLOCK_SIDE,
            "PAIRS": each,
            "SIDE": BLOCK_SIDE,
            "MAX_HALVINGS": min(tiles.max_halvings, (tiles.block_m // PREFILL_BLOCK_M).bit_length() - 1),
        }
        return Launch(
            moe_prefill_matmul, (grouping.max_tiles * (pairs // each),), args, warps, stages, Wait.BEFORE_TRIGGER
        )

    def _matmul(self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows) -> None:
        self.add(self.matmul_launch(inputs, grouping, experts, projection, out))

    def matmul_launch(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows
    ) -> Launch:
        is_up, tiles = projection == "w13", experts.tiles
        format, weight_rows = experts.format, experts.weights._matrix(projection).n
        input_bits = format.input_bits(inputs.pointer.dtype)
        shape = MatmulShape(weight_rows, inputs.columns, experts.bits, input_bits, format.max_block_k)
        fitted = MatmulTiles.fit(tiles.of_matmul(is_up), shape, self.target)
        steps = format.matmul_steps(self.target, inputs.pointer.dtype)
        lists = (grouping.tiles, grouping.tile_routes) if isinstance(grouping, _TileList) else (None, None)
        # The second matmul reads the tile list, and some of its weights, while the first is still running.
        weights, bias = experts.weight_args(projection), experts.bias_args(projection)
        prefetched = (weights, bias) if fitted.prefetch_steps else ()
        wait, early = (
            (Wait.BEFORE_TRIGGER, Early()) if is_up else (Wait.AFTER_TRIGGER, Early(weights=prefetched, inputs=lists))
        )
        n_blocks, group_size = ceil_div(weight_rows, fitted.block_n), format.inputs.group_size if format.inputs else 0
        sizes = (inputs.columns, group_size, fitted.block_k, fitted.prefetch_steps)
        hints = (fitted.stages if steps.loads_scales else None, fitted.unroll if fitted.unroll > 1 else None)
        loop = LoopArgs._make(map(Fixed, (*sizes, *hints)))
        args = {
            **self._matmul_args(inputs, grouping, experts, projection, out),
            "weights": weights,
            "bias": bias,
            "tiles_ptr": lists[0],
            "tile_routes_ptr": lists[1],
            "shifts_ptr": out.shifts,
            "routes_per_rank": out.rows_per_rank,
            "max_tiles": grouping.max_tiles,
            "first_program": None,
            "first_shared_route": grouping.num_routes if experts.shared and is_up else None,
            "FORMAT": steps,
            "loop": loop,
            "ROUTES_PER_INPUT": grouping.top_k if is_up else 1,
            "WAIT_FIRST": wait is Wait.BEFORE_TRIGGER,
            "N_BLOCKS": n_blocks,
            "BLOCK_N": fitted.block_n,
            "GROUP_M": tiles.group_m,
            # Only a requantise or a combine takes the hint back as it reads. The second matmul would leave it set.
            "KEEP_IN_L2": bool(tiles.keep_in_l2) and (format.inputs is not None or not is_up),
            "MAX_HALVINGS": tiles.halvings,
            "PTX": self.target.has_ptx,
            "PDL": self.target.supports_pdl,
        }
        return Launch(moe_matmul, (grouping.max_tiles * n_blocks,), args, fitted.warps, fitted.stages, wait, early)
