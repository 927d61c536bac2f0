"""The stages that are the GPU's own: routes are grouped into lists, and rows stay where they are."""

from dataclasses import dataclass

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Pointer
from tilestep.moe.kernel_matmul import moe_matmul
from tilestep.moe.kernel_routing import COUNTER_STRIDE, moe_count, moe_place, moe_prepare
from tilestep.moe.operands import Experts, Grouping, Routes, Rows, Strided
from tilestep.moe.stages import Chain
from tilestep.moe.tiles import (
    ONE_PROGRAM_ROUTES,
    PAIRWISE_ROUTES,
    MatmulTiles,
    max_token_tiles,
    row_block,
    size_class,
)

_ROUTE_BLOCK = 128


@dataclass(frozen=True)
class _Listed(Grouping):
    tiles: Pointer  # Each tile's expert and its number of routes.
    members: Pointer  # Each tile's routes.


class GpuChain(Chain):
    def group(
        self, routes: Routes, experts: Experts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        total, count, tile = routes.tokens * routes.top_k, experts.weights.num_experts, experts.tiles.tokens
        max_tiles = max_token_tiles(total, count, tile)
        take = self.scratch.take
        lists = [take(torch.int32, size) for size in (total, 2 * max_tiles, tile * max_tiles)]
        # By size class, so that a class has one set of kernels.
        most = size_class(routes.tokens) * routes.top_k
        at_once = max(next_pow2(most), 16) if most <= ONE_PROGRAM_ROUTES else 0
        counts_pointer, counts_stride = self._optional(counts, torch.int64)
        args = {
            **self.route_args(routes, count),
            **dict(zip(("experts_ptr", "tiles_ptr", "members_ptr"), lists, strict=True)),
            "counters_ptr": None if most <= PAIRWISE_ROUTES else take(torch.int32, count * COUNTER_STRIDE.value),
            "ranks_ptr": None if at_once else take(torch.int32, total),
            "counts_ptr": counts_pointer,
            "counts_stride": counts_stride,
            "max_tiles": max_tiles,
            "EXPERTS_BLOCK": next_pow2(count),
            "TILE": tile,
            "BLOCK": _ROUTE_BLOCK,
        }
        quantized = x and self.take_rows(torch.int8, routes.tokens, x.columns)
        hidden = experts.weights.hidden_size
        own = {
            "x_ptr": x and x.pointer,
            "x_stride": x.stride_argument if x else 0,
            "quantized_ptr": quantized and quantized.pointer,
            "scales_ptr": quantized and quantized.scales,
            "HIDDEN": hidden,
            "HIDDEN_BLOCK": row_block(hidden),
            "ROUTES": at_once,
            "TILE": tile if at_once else 0,
        }
        self.add(moe_prepare, 1 + (routes.tokens if x else 0), {**args, **own}, warps=8)
        if not at_once:
            self.add(moe_count, ceil_div(total, _ROUTE_BLOCK), args)
            self.add(moe_place, ceil_div(total, _ROUTE_BLOCK), args)
        return _Listed(total, routes.top_k, max_tiles, *lists), quantized

    def _matmul(self, inputs: Rows, grouping: Grouping, experts: Experts, bank: str, limit: float, out: Rows) -> None:
        gated, tiles = bank == "w13", experts.tiles
        rows = out.columns * (2 if gated else 1)
        fitted = MatmulTiles.fit(tiles, gated, rows, inputs.columns, experts.weights.dtype.itemsize, self.target)
        args = {
            **self._matmul_args(inputs, grouping, experts, bank, limit, out),
            "tiles_ptr": grouping.tiles if isinstance(grouping, _Listed) else None,
            "members_ptr": grouping.members if isinstance(grouping, _Listed) else None,
            "shifts_ptr": out.shifts,
            "per_rank": out.per_rank,
            "max_tiles": grouping.max_tiles,
            "ROUTES_PER_INPUT": grouping.top_k if gated else 1,
            "ROWS": fitted.rows,
            "STEP": fitted.depth,
            "GROUP": tiles.group,
            # Only where the reader, a requantise or a combine, takes the hint back.
            "KEEP": bool(tiles.keep) and (experts.weights.quantized or not gated),
            "EARLY": fitted.early,
            "NARROW": tiles.halvings,
            "PTX": self.target.has_ptx,
        }
        self.add(moe_matmul, grouping.max_tiles * ceil_div(rows, fitted.rows), args, fitted.warps, fitted.stages)
