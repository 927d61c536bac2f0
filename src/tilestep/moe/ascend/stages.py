"""These stages are Ascend's own. They copy each route's input, so that an expert's rows are adjacent."""

from dataclasses import dataclass
from typing import Any

import torch

from tilestep._core.intmath import ceil_div, floor_pow2, round_up
from tilestep._core.sizes import at_least
from tilestep._runtime.launch import Pointer
from tilestep._runtime.pipeline import grid_stride_launch
from tilestep.formats.matmul.operands import PartArgs
from tilestep.moe.ascend.kernel_matmul import ascend_moe_matmul
from tilestep.moe.ascend.kernel_routing import ascend_moe_count, ascend_moe_sort
from tilestep.moe.ascend.tiles import matmul_tile, routing_tile
from tilestep.moe.operands import Grouping, PlannedExperts, Routes, Rows, Strided, optional_vector
from tilestep.moe.stages import MoePipeline
from tilestep.moe.tiles import max_token_tiles, row_block


@dataclass(frozen=True, eq=False)
class _Counted(Grouping):
    """These routes have been counted. The sort fills in what the pointers point to."""

    tile_ends: Pointer  # Where each expert's tiles end.
    row_ends: Pointer
    parts: int  # How many runs of tokens were counted apart.
    sort_args: dict[str, Any]


class AscendPipeline(MoePipeline):
    def group(
        self, routes: Routes, experts: PlannedExperts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        """Only count the routes. The grouping is filled in when `run_experts` has the rows to sort."""
        num_routes, num_experts = routes.tokens * routes.top_k, experts.weights.num_experts
        block_m, (block_t, experts_block) = experts.tiles.block_m, routing_tile(num_experts, self.target)
        part_tokens = at_least(ceil_div(routes.tokens, self.target.cores), 1)
        parts, padded = at_least(ceil_div(routes.tokens, part_tokens), 1), round_up(num_experts, experts_block)
        route_rows, tile_ends, row_ends = (self.scratch(torch.int32, size) for size in (num_routes, padded, padded))
        counts_pointer, counts_stride = optional_vector(self, counts, torch.int64)
        args = {
            **routes.args(self, num_experts)._asdict(),
            "NUM_EXPERTS": num_experts,
            "TOP_K": routes.top_k,
            "route_experts_ptr": self.scratch(torch.int32, num_routes),
            "part_counts_ptr": self.scratch(torch.int32, parts * padded),
            "route_rows_ptr": route_rows,
            "tile_ends_ptr": tile_ends,
            "row_ends_ptr": row_ends,
            "counts_ptr": counts_pointer,
            "counts_stride": counts_stride,
            "num_tokens": routes.tokens,
            "part_tokens": part_tokens,
            "BLOCK_T": block_t,
            "EXPERTS_BLOCK": experts_block,
            "BLOCK_M_BITS": block_m.bit_length() - 1,
        }
        self.add(grid_stride_launch(ascend_moe_count, parts * padded // experts_block, args, self.target))
        max_tiles = max_token_tiles(num_routes, num_experts, block_m)
        grouping = _Counted(num_routes, routes.top_k, max_tiles, route_rows, tile_ends, row_ends, parts, args)
        return grouping, x and self.inputs_for(experts, x, routes.tokens)

    def run_experts(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, dtype: torch.dtype, out: Rows | None = None
    ) -> Rows:
        if not isinstance(grouping, _Counted):
            return super().run_experts(inputs, grouping, experts, dtype, out)
        y = super().run_experts(self._sort(inputs, grouping), grouping, experts, dtype)._replace(sorted=True)
        if out is not None:  # A caller that names a destination wants it in route order.
            self.add(self.combine_launch(y, grouping.route_experts, None, (grouping.num_routes, 1), out))
        return out or y

    def _sort(self, inputs: Rows, grouping: _Counted) -> Rows:
        out = self.scratch_rows(inputs.pointer.dtype, grouping.num_routes, inputs.columns, int(bool(inputs.scales)))
        own = {
            "input_ptr": inputs.pointer,
            "input_scales_ptr": inputs.scales,
            "input_stride": inputs.stride_argument,
            "out_ptr": out.pointer,
            "out_scales_ptr": out.scales,
            "HIDDEN": inputs.columns,
            "HIDDEN_BLOCK": row_block(inputs.columns),
        }
        self.add(grid_stride_launch(ascend_moe_sort, grouping.parts, {**grouping.sort_args, **own}, self.target))
        return out

    def _matmul(self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows) -> None:
        weights, num_experts = experts.weight_args(projection), experts.weights.num_experts
        codes, scales = weights.parts[0], weights.parts[1] if len(weights.parts) > 1 else None
        row_step = 2 if weights.interleaved.value else 1
        strided = 1 not in (codes.row_stride.value * row_step, codes.column_stride.value)
        sizes = (experts.tiles.block_m, out.columns, inputs.columns, experts.bits)
        block_n, block_k = matmul_tile(*sizes, strided, self.target)
        args = {
            **self._matmul_args(inputs, grouping, experts, projection, out),
            **_flat_args("weight", codes),
            **_flat_args("scale", scales),
            **_flat_args("bias", experts.bias_args(projection)),
            "ROW_STEP": row_step,
            "table_ptr": weights.table_ptr,
            "tile_ends_ptr": grouping.tile_ends if isinstance(grouping, _Counted) else None,
            "row_ends_ptr": grouping.row_ends if isinstance(grouping, _Counted) else None,
            "n_blocks": ceil_div(out.columns, block_n),
            "k_size": inputs.columns,
            "INPUT_MAJOR": codes.column_stride.value != 1 and not strided,
            "NUM_EXPERTS": num_experts,
            "SEARCH_STEP": floor_pow2(num_experts),
            "BLOCK_N": block_n,
            "BLOCK_K": block_k,
        }
        jobs = grouping.max_tiles * ceil_div(out.columns, block_n)
        self.add(grid_stride_launch(ascend_moe_matmul, jobs, args, self.target, matrix=True, warps=8))


def _flat_args(prefix: str, part: PartArgs | None) -> dict[str, Any]:
    """Triton for Ascend has no tuples, so each field becomes a parameter, such as WEIGHT_ROW_STRIDE."""
    constants = {f"{prefix}_{name}".upper(): getattr(part, name).value if part else 0 for name in PartArgs._fields[1:]}
    return {f"{prefix}_ptr": part and part.ptr, **constants}
