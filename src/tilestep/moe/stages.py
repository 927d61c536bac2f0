"""Each MoE stage adds kernel launches to a pipeline. Stages work on pointers, so a regime can chain those it needs."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._runtime.launch import Early, Launch, Pointer, Wait
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep.formats.inputs import InputFormat
from tilestep.moe.common.kernel_combine import moe_combine
from tilestep.moe.common.kernel_quantize import moe_requantize
from tilestep.moe.operands import Grouping, Layer, PlannedExperts, Routes, Rows, Strided, optional_vector
from tilestep.moe.tiles import combine_block, requantize_tiles, size_class


class MoePipeline(Pipeline, ABC):
    """The stages are `group`, `run_experts` and `combine`. GPUs and Ascend each have a subclass."""

    def scratch_rows(self, dtype: torch.dtype, rows: int, columns: int, groups: int = 0) -> Rows:
        scales = self.scratch(torch.float32, rows * groups) if groups else None
        return Rows(self.scratch(dtype, rows * columns), columns, columns, scales)

    def quantized_rows(self, format: InputFormat, rows: int, columns: int) -> Rows:
        return self.scratch_rows(format.dtype, rows, columns, format.groups(columns))

    @abstractmethod
    def group(
        self, routes: Routes, experts: PlannedExperts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        """Group the routes by expert. If x is given, and the experts quantise it, that is done too."""

    @staticmethod
    def one_group(rows: int, block_m: int = 1) -> Grouping:
        return Grouping(rows, 1, ceil_div(rows, block_m), None)

    def run_experts(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, dtype: torch.dtype, out: Rows | None = None
    ) -> Rows:
        """Return each route's result, [routes, hidden]. The rows of routes with no local expert are left unwritten."""
        h, y = self.results_of(grouping, experts, dtype, out)
        self._matmul(inputs, grouping, experts, "w13", h)
        format = experts.format.inputs
        self._matmul(self.quantize(h, grouping, format) if format else h, grouping, experts, "w2", y)
        return y

    def results_of(
        self, grouping: Grouping, experts: PlannedExperts, dtype: torch.dtype, out: Rows | None = None
    ) -> tuple[Rows, Rows]:
        """Return where the two matmuls store. The first's results are fp32 if they are to be quantised."""
        weights, routes = experts.weights, grouping.all_routes
        h = self.scratch_rows(torch.float32 if experts.format.inputs else dtype, routes, weights.intermediate_size)
        y = out or self.scratch_rows(dtype, routes, weights.hidden_size)
        discard = bool(experts.tiles.discard_from_l2) and self.target.supports_pdl
        return h._replace(discard=discard), y._replace(discard=discard)

    def inputs_for(self, experts: PlannedExperts, x: Rows, tokens: int) -> Rows:
        """Return x as these experts take it."""
        format = experts.format.inputs
        return self.quantize(x, self.one_group(tokens), format) if format else x

    def run_shared(self, inputs: Rows, tokens: int, experts: PlannedExperts, dtype: torch.dtype) -> Rows:
        return self.run_experts(inputs, self.one_group(tokens, experts.tiles.block_m), experts, dtype)

    @abstractmethod
    def _matmul(self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows) -> None:
        """Multiply by "w13" and apply the activation, or multiply by "w2"."""

    def _matmul_args(
        self, inputs: Rows, grouping: Grouping, experts: PlannedExperts, projection: str, out: Rows
    ) -> dict[str, Any]:
        return {
            "input_ptr": inputs.pointer,
            "input_scales_ptr": inputs.scales,
            "input_stride": inputs.stride_argument,
            "out_ptr": out.pointer,
            "num_routes": grouping.num_routes,
            "limit": experts.activation.limit,
            "N": out.columns,
            "ACTIVATION": experts.activation.name if projection == "w13" else None,
            "GATED": experts.weights._matrix(projection).gated,
            "BLOCK_M": experts.tiles.block_m,
        }

    def quantize(self, h: Rows, grouping: Grouping, format: InputFormat, out: Rows | None = None) -> Rows:
        """Quantise the rows of the routes that have an expert. Among sorted rows the spare ones come too."""
        out = out or self.quantized_rows(format, grouping.num_routes, h.columns)
        most_routes = size_class(grouping.num_routes // grouping.top_k) * grouping.top_k
        rows, block, warps = requantize_tiles(most_routes, h.columns, self.target)
        route_experts = None if self.target.ascend else grouping.route_experts
        args = {
            "h_ptr": h.pointer,
            "h_stride": h.stride_argument,
            "route_experts_ptr": route_experts,
            "out_ptr": out.pointer,
            "scales_ptr": out.scales,
            "COLUMNS": h.columns,
            "GROUP_SIZE": format.group_size,
            "num_routes": grouping.num_routes,
            "BLOCK_M": rows,
            "BLOCK": block,
            "DISCARD": h.discard,
            "PDL": self.target.supports_pdl,
        }
        jobs, early = ceil_div(grouping.num_routes, rows), Early(inputs=route_experts)
        self.add(
            grid_stride_launch(
                moe_requantize, jobs, args, self.target, warps=warps, wait=Wait.AFTER_TRIGGER, early=early
            )
        )
        return out

    def final_launch(self, layer: Layer, grouping: Grouping, y: Rows, shared_y: Rows | None) -> Launch:
        """Return the combine that writes a layer's `out`. A shared expert that is listed has the last rows of y."""
        shared_y, routes = y.from_row(grouping.num_routes) if layer.routed.shared else shared_y, layer.routes
        rest = (routes.tokens, routes.top_k), layer.out, shared_y, routes.mask, layer.shared_weight
        return self.combine_launch(y, grouping.route_experts, layer.topk_weights, *rest)

    def combine_launch(
        self,
        y: Rows,
        route_experts: Pointer | None,
        topk_weights: Strided | None,
        shape: tuple[int, int],
        out: Rows,
        shared: Rows | None = None,
        active: Strided | None = None,
        shared_weight: Strided | None = None,
    ) -> Launch:
        """Sum the rows of y, whose `shape` is (tokens, top_k). A route with a negative expert does not count."""
        (tokens, top_k), (mask, mask_stride) = shape, optional_vector(self, active, torch.bool)
        block = combine_block(size_class(tokens), out.columns, top_k, self.target)
        args = {
            "y_ptr": y.pointer,
            "shared_ptr": shared and shared.pointer,
            "shared_weight_ptr": shared_weight and shared_weight.pointer,
            "shared_weight_stride": shared_weight and shared_weight.strides[0],
            "route_experts_ptr": route_experts,
            "topk_weights_ptr": topk_weights and topk_weights.pointer,
            "token_stride": topk_weights.strides[0] if topk_weights else 0,
            "slot_stride": topk_weights.strides[1] if topk_weights else 0,
            "mask_ptr": mask,
            "mask_stride": mask_stride,
            "out_ptr": out.pointer,
            "out_stride": out.stride_argument,
            "HIDDEN": out.columns,
            "TOP_K": top_k,
            "SLOTS_BLOCK": next_pow2(top_k),
            "BLOCK": block,
            "SORTED": y.sorted,
            "DISCARD": y.discard,
            "PDL": self.target.supports_pdl,
        }
        jobs = tokens * ceil_div(out.columns, block)
        return grid_stride_launch(moe_combine, jobs, args, self.target, wait=Wait.BEFORE_TRIGGER)
