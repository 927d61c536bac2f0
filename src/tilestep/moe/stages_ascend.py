"""The stages that are Ascend's own: each route's input is copied, so that an expert's rows are adjacent."""

from dataclasses import dataclass
from typing import Any

import torch

from tilestep._core.intmath import ceil_div, floor_pow2, round_up
from tilestep._core.launch import Pointer
from tilestep.moe.kernel_ascend_matmul import ascend_moe_matmul
from tilestep.moe.kernel_ascend_routing import ascend_moe_count, ascend_moe_sort
from tilestep.moe.operands import Experts, Grouping, Routes, Rows, Strided
from tilestep.moe.stages import Chain
from tilestep.moe.tiles import ascend_matmul_tile, ascend_routing_tile, max_token_tiles, row_block


@dataclass(frozen=True)
class _Counted(Grouping):
    """Its pointers are filled in by the sort."""

    tile_ends: Pointer  # Where each expert's tiles end.
    row_ends: Pointer
    parts: int  # Of the tokens, that were counted apart.
    sort_args: dict[str, Any]


class AscendChain(Chain):
    def group(
        self, routes: Routes, experts: Experts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        """This only counts. The grouping is filled in when `run_experts` has the rows to sort."""
        total, count, tile = routes.tokens * routes.top_k, experts.weights.num_experts, experts.tiles.tokens
        tokens_block, experts_block = ascend_routing_tile(count, self.target)
        part_tokens = max(ceil_div(routes.tokens, self.target.cores), 1)
        parts, padded = max(ceil_div(routes.tokens, part_tokens), 1), round_up(count, experts_block)

        def take(size: int) -> Pointer:
            return self.scratch.take(torch.int32, size)

        places, tile_ends, row_ends = take(total), take(padded), take(padded)
        counts_pointer, counts_stride = self._optional(counts, torch.int64)
        args = {
            **self.route_args(routes, count),
            "experts_ptr": take(total),
            "loads_ptr": take(parts * padded),
            "places_ptr": places,
            "tile_ends_ptr": tile_ends,
            "row_ends_ptr": row_ends,
            "counts_ptr": counts_pointer,
            "counts_stride": counts_stride,
            "tokens": routes.tokens,
            "part_tokens": part_tokens,
            "TOKENS": tokens_block,
            "EXPERTS_BLOCK": experts_block,
            "TILE_BITS": tile.bit_length() - 1,
        }
        self.add_jobs(ascend_moe_count, parts * padded // experts_block, args)
        max_tiles = max_token_tiles(total, count, tile)
        grouping = _Counted(total, routes.top_k, max_tiles, places, tile_ends, row_ends, parts, args)
        return grouping, x and self.quantize(x, self.one_group(routes.tokens))

    def run_experts(
        self,
        inputs: Rows,
        grouping: Grouping,
        experts: Experts,
        limit: float,
        dtype: torch.dtype,
        out: Rows | None = None,
    ) -> Rows:
        if not isinstance(grouping, _Counted):
            return super().run_experts(inputs, grouping, experts, limit, dtype, out)
        y = super().run_experts(self._sort(inputs, grouping), grouping, experts, limit, dtype)._replace(sorted=True)
        if out is not None:  # Its reader wants route order.
            self.combine(y, grouping.live, None, (grouping.routes, 1), out)
        return out or y

    def _sort(self, inputs: Rows, grouping: _Counted) -> Rows:
        out = self.take_rows(inputs.pointer.dtype, grouping.routes, inputs.columns)
        own = {
            "input_ptr": inputs.pointer,
            "input_scales_ptr": inputs.scales,
            "input_stride": inputs.stride_argument,
            "out_ptr": out.pointer,
            "out_scales_ptr": out.scales,
            "HIDDEN": inputs.columns,
            "HIDDEN_BLOCK": row_block(inputs.columns),
        }
        self.add_jobs(ascend_moe_sort, grouping.parts, {**grouping.sort_args, **own})
        return out

    def _matmul(self, inputs: Rows, grouping: Grouping, experts: Experts, bank: str, limit: float, out: Rows) -> None:
        weights, args = experts.weights, self._matmul_args(inputs, grouping, experts, bank, limit, out)
        strided = 1 not in (args["WEIGHT_ROW_STRIDE"], args["WEIGHT_COLUMN_STRIDE"])
        sizes = (out.columns, inputs.columns, weights.dtype.itemsize)
        rows, step = ascend_matmul_tile(experts.tiles, *sizes, strided, self.target)
        own = {
            "tile_ends_ptr": grouping.tile_ends if isinstance(grouping, _Counted) else None,
            "row_ends_ptr": grouping.row_ends if isinstance(grouping, _Counted) else None,
            "blocks": ceil_div(out.columns, rows),
            "depth": inputs.columns,
            "INPUT_MAJOR": args["WEIGHT_COLUMN_STRIDE"] != 1 and not strided,
            "EXPERTS": weights.num_experts,
            "SEARCH_STEP": floor_pow2(weights.num_experts),
            "ROWS": rows,
            "STEP": step,
        }
        jobs = grouping.max_tiles * ceil_div(out.columns, rows)
        self.add_jobs(ascend_moe_matmul, jobs, {**args, **own}, warps=8, matrix=True)
