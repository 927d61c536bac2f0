"""The MoE stages as kernel launches, over pointers, so that any layer can chain the ones that it needs."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Launch, Pointer, Scratch, shared_out
from tilestep._core.plans import ALIGNMENT
from tilestep._core.target import Target
from tilestep.moe.kernel_combine import moe_combine
from tilestep.moe.kernel_quantize import moe_requantize
from tilestep.moe.operands import Experts, Grouping, Routes, Rows, Strided
from tilestep.moe.tiles import combine_block, requantize_tiles, size_class


class Chain(ABC):
    """Collects stages, and lays out the scratch that passes between them."""

    def __init__(self, target: Target, scratch: Scratch) -> None:
        self.target, self.scratch = target, scratch
        self.launches: list[Launch] = []

    def add(self, kernel: Any, programs: int, args: dict[str, Any], warps: int = 4, stages: int = 1) -> None:
        args = {**args, "CHAINED": self.target.chains}
        self.launches.append(Launch(kernel, (programs,), args, warps, stages, chained=True))

    def add_jobs(self, kernel: Any, jobs: int, args: dict[str, Any], warps: int = 4, matrix: bool = False) -> None:
        """For a kernel that loops over `jobs_of`."""
        launch = shared_out(kernel, jobs, {**args, "CHAINED": self.target.chains}, self.target, matrix)
        self.launches.append(replace(launch, warps=warps, chained=True))

    def take_rows(self, dtype: torch.dtype, rows: int, columns: int) -> Rows:
        scales = self.scratch.take(torch.float32, rows) if dtype == torch.int8 else None
        return Rows(self.scratch.take(dtype, rows * columns), columns, columns, scales)

    def _optional(self, vector: Strided | None, dtype: torch.dtype) -> tuple[Pointer, int]:
        """A pointer and a stride, which is -1 for a vector that is absent. Both cases then share one kernel."""
        if vector is None:
            return Pointer(self.scratch.operand, dtype, region=slice(0, ALIGNMENT)), -1
        return vector.pointer, vector.strides[0]

    def route_args(self, routes: Routes, experts: int) -> dict[str, Any]:
        """The arguments of `read_routes`."""
        mask, mask_stride = self._optional(routes.mask, torch.bool)
        return {
            "ids_ptr": routes.ids.pointer,
            "token_stride": routes.ids.strides[0],
            "slot_stride": routes.ids.strides[1],
            "map_ptr": routes.expert_map and routes.expert_map.pointer,
            "map_stride": routes.expert_map.strides[0] if routes.expert_map else 0,
            "map_size": routes.map_size,
            "mask_ptr": mask,
            "mask_stride": mask_stride,
            "total": routes.tokens * routes.top_k,
            "EXPERTS": experts,
            "TOP_K": routes.top_k,
        }

    @abstractmethod
    def group(
        self, routes: Routes, experts: Experts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        """Group the routes by expert. If x is given, it is quantised too, and returned."""

    def run_experts(
        self,
        inputs: Rows,
        grouping: Grouping,
        experts: Experts,
        limit: float,
        dtype: torch.dtype,
        out: Rows | None = None,
    ) -> Rows:
        """Each route's result, [routes, hidden]. The rows of routes with no local expert are left unwritten."""
        weights, discard = experts.weights, bool(experts.tiles.discard) and self.target.chains
        h = self.take_rows(torch.float32 if weights.quantized else dtype, grouping.routes, weights.intermediate_size)
        self._matmul(inputs, grouping, experts, "w13", limit, h)
        if weights.quantized:
            h = self.quantize(h._replace(discard=discard), grouping)
        y = out or self.take_rows(dtype, grouping.routes, weights.hidden_size)
        self._matmul(h, grouping, experts, "w2", limit, y)
        return y._replace(discard=discard)

    def run_shared(self, inputs: Rows, tokens: int, experts: Experts, limit: float, dtype: torch.dtype) -> Rows:
        return self.run_experts(inputs, self.one_group(tokens, experts.tiles.tokens), experts, limit, dtype)

    @abstractmethod
    def _matmul(self, inputs: Rows, grouping: Grouping, experts: Experts, bank: str, limit: float, out: Rows) -> None:
        """Multiply by "w13", with SwiGLU, or by "w2"."""

    def _matmul_args(
        self, inputs: Rows, grouping: Grouping, experts: Experts, bank: str, limit: float, out: Rows
    ) -> dict[str, Any]:
        return {
            **experts.bank_args(bank),
            "input_ptr": inputs.pointer,
            "input_scales_ptr": inputs.scales,
            "input_stride": inputs.stride_argument,
            "out_ptr": out.pointer,
            "total": grouping.routes,
            "limit": limit,
            "FEATURES": out.columns,
            "DEPTH": inputs.columns,
            "GATED": bank == "w13",
            "TILE": experts.tiles.tokens,
            # The interpreter holds bf16 as integers, and would multiply those.
            "WIDEN": self.target.vendor == "interpreter" and experts.weights.dtype == torch.bfloat16,
        }

    @staticmethod
    def one_group(rows: int, tile: int = 1) -> Grouping:
        return Grouping(rows, 1, ceil_div(rows, tile), None)

    def quantize(self, h: Rows, grouping: Grouping, out: Rows | None = None) -> Rows:
        """Quantise the rows of the routes that have an expert. Among sorted rows the spare ones come too."""
        out = out or self.take_rows(torch.int8, grouping.routes, h.columns)
        rows, block, warps = requantize_tiles(
            size_class(grouping.routes // grouping.top_k) * grouping.top_k, h.columns, self.target
        )
        args = {
            "h_ptr": h.pointer,
            "h_stride": h.stride_argument,
            "experts_ptr": None if self.target.ascend else grouping.live,
            "out_ptr": out.pointer,
            "scales_ptr": out.scales,
            "COLUMNS": h.columns,
            "total": grouping.routes,
            "ROWS": rows,
            "BLOCK": block,
            "DISCARD": h.discard,
        }
        self.add_jobs(moe_requantize, ceil_div(grouping.routes, rows), args, warps)
        return out

    def combine(
        self,
        y: Rows,
        live: Pointer | None,
        factors: Strided | None,
        shape: tuple[int, int],
        out: Rows,
        shared: Rows | None = None,
        active: Strided | None = None,
    ) -> None:
        """Sum the rows of y, whose `shape` is (tokens, top_k). `live` is negative for a route that does not count."""
        (tokens, top_k), (mask, mask_stride) = shape, self._optional(active, torch.bool)
        block = combine_block(size_class(tokens), out.columns, top_k, self.target)
        args = {
            "y_ptr": y.pointer,
            "shared_ptr": shared and shared.pointer,
            "experts_ptr": live,
            "weights_ptr": factors and factors.pointer,
            "token_stride": factors.strides[0] if factors else 0,
            "slot_stride": factors.strides[1] if factors else 0,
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
        }
        self.add_jobs(moe_combine, tokens * ceil_div(out.columns, block), args)
