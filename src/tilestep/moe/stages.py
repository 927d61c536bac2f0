"""The MoE stages as kernel launches, over pointers, so that any layer can chain the ones that it needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Launch, Multiple, Operands, Pointer, Scratch, stride_of
from tilestep._core.plans import ALIGNMENT
from tilestep._core.target import Target
from tilestep.moe.kernel_combine import moe_combine
from tilestep.moe.kernel_matmul import moe_matmul
from tilestep.moe.kernel_quantize import moe_requantize
from tilestep.moe.kernel_routing import COUNTER_STRIDE, moe_count, moe_place, moe_prepare
from tilestep.moe.tiles import (
    ONE_PROGRAM_ROUTES,
    PAIRWISE_ROUTES,
    MatmulTiles,
    MoeShape,
    MoeTiles,
    choose_tiles,
    combine_block,
    max_token_tiles,
    requantize_tiles,
    row_block,
    size_class,
)
from tilestep.moe.weights import BANKS, ExpertWeights

_ROUTE_BLOCK = 128


class Strided(NamedTuple):
    pointer: Pointer
    strides: tuple[int, ...]

    @classmethod
    def of(cls, operands: Operands, name: str, tensor: Tensor) -> "Strided":
        return cls(operands.required(name), tuple(stride_of(tensor, axis) for axis in range(tensor.dim())))


class Rows(NamedTuple):
    """A matrix with contiguous rows, which start on aligned addresses if their length allows it."""

    pointer: Pointer
    stride: int
    columns: int
    scales: Pointer | None = None
    # For a destination in the ranks' windows: where those lie, and how many rows go to each in turn.
    shifts: Pointer | None = None
    per_rank: int | None = None

    @property
    def stride_argument(self) -> int | Multiple:
        lanes = ALIGNMENT // self.pointer.dtype.itemsize
        return self.stride if self.columns % lanes else Multiple(self.stride, lanes)


class Routes(NamedTuple):
    """The ids, [tokens, top_k], and what turns them into local experts."""

    tokens: int
    top_k: int
    ids: Strided
    mask: Strided | None = None
    expert_map: Strided | None = None
    map_size: int = 0


class Grouping(NamedTuple):
    """Routes in token tiles. With no list, one expert takes them all."""

    routes: int
    top_k: int
    max_tiles: int
    experts: Pointer | None = None
    tiles: Pointer | None = None
    members: Pointer | None = None


@dataclass(frozen=True)
class Experts:
    """A layer's weights among a program's operands, with the tiles for this call."""

    weights: ExpertWeights
    operands: Operands
    prefix: str
    tiles: MoeTiles

    @classmethod
    def plan(
        cls,
        weights: ExpertWeights,
        operands: Operands,
        prefix: str,
        tokens: int,
        top_k: int,
        spread: int,
        target: Target,
    ) -> "Experts":
        """`spread` is the number of experts, on all ranks, that the tokens choose among."""
        sizes = (weights.hidden_size, weights.intermediate_size, max(spread, 1), top_k, weights.dtype.itemsize)
        return cls(weights, operands, prefix, choose_tiles(MoeShape(*sizes, size_class(tokens)), target))

    @property
    def table(self) -> Pointer | None:
        return self.operands.pointer(f"{self.prefix}table")

    def bank(self, name: str) -> tuple[Pointer | None, tuple[int, ...] | None]:
        """A bank's pointer, and its layout as `locate` takes it."""
        tensor = getattr(self.weights, name)
        if tensor is None:
            return None, None
        index = BANKS.index(name)
        layout = self.weights._layout(index)
        first = tensor.stride(0) if self.table is None else 3 * index * self.weights.num_experts
        return self.operands.pointer(self.prefix + name, bool(layout.aligned)), (first, *map(int, layout))


class Chain:
    """Collects stages, and lays out the scratch that passes between them."""

    def __init__(self, target: Target, scratch: Scratch) -> None:
        self.target, self.scratch = target, scratch
        self.launches: list[Launch] = []

    def add(self, kernel: Any, programs: int, args: dict[str, Any], warps: int = 4, stages: int = 1) -> None:
        args = {**args, "CHAINED": self.target.chains}
        self.launches.append(Launch(kernel, (programs,), args, warps, stages, chained=True))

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

    def group(
        self, routes: Routes, experts: Experts, counts: Strided | None, x: Rows | None = None
    ) -> tuple[Grouping, Rows | None]:
        """Group the routes by expert. If x is given, it is quantised in the same launch and returned."""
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
        return Grouping(total, routes.top_k, max_tiles, *lists), quantized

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
        weights = experts.weights
        h = self.take_rows(torch.float32 if weights.quantized else dtype, grouping.routes, weights.intermediate_size)
        self._matmul(inputs, grouping, experts, "w13", limit, h)
        if weights.quantized:
            h = self.quantize(h, grouping)
        y = out or self.take_rows(dtype, grouping.routes, weights.hidden_size)
        self._matmul(h, grouping, experts, "w2", limit, y)
        return y

    def run_shared(self, inputs: Rows, tokens: int, experts: Experts, limit: float, dtype: torch.dtype) -> Rows:
        return self.run_experts(inputs, self.one_group(tokens, experts.tiles.tokens), experts, limit, dtype)

    def _matmul(self, inputs: Rows, grouping: Grouping, experts: Experts, bank: str, limit: float, out: Rows) -> None:
        gated, tiles, dtype = bank == "w13", experts.tiles, experts.weights.dtype
        rows = out.columns * (2 if gated else 1)
        fitted = MatmulTiles.fit(tiles, gated, rows, inputs.columns, dtype.itemsize, self.target)
        (weight, weight_layout), (scales, scale_layout) = experts.bank(bank), experts.bank(f"{bank}_scale")
        args = {
            "input_ptr": inputs.pointer,
            "input_scales_ptr": inputs.scales,
            "input_stride": inputs.stride_argument,
            "weight_ptr": weight,
            "scales_ptr": scales,
            "table_ptr": experts.table,
            "tiles_ptr": grouping.tiles,
            "members_ptr": grouping.members,
            "out_ptr": out.pointer,
            "shifts_ptr": out.shifts,
            "per_rank": out.per_rank,
            "total": grouping.routes,
            "max_tiles": grouping.max_tiles,
            "limit": limit,
            "WEIGHT_LAYOUT": weight_layout,
            "SCALE_LAYOUT": scale_layout,
            "FEATURES": out.columns,
            "DEPTH": inputs.columns,
            "ROUTES_PER_INPUT": grouping.top_k if gated else 1,
            "GATED": gated,
            "ROWS": fitted.rows,
            "TILE": tiles.tokens,
            "STEP": fitted.depth,
            "GROUP": tiles.group,
            # Only where the reader, a requantise or a combine, takes the hint back.
            "KEEP": bool(tiles.keep) and (experts.weights.quantized or not gated),
            "EARLY": fitted.early,
            "NARROW": bool(tiles.narrow) and tiles.tokens >= 32,
            "PTX": self.target.has_ptx,
            # The interpreter holds bf16 as integers, and would multiply those.
            "WIDEN": self.target.vendor == "interpreter" and dtype == torch.bfloat16,
        }
        self.add(moe_matmul, grouping.max_tiles * ceil_div(rows, fitted.rows), args, fitted.warps, fitted.stages)

    @staticmethod
    def one_group(rows: int, tile: int = 1) -> Grouping:
        return Grouping(rows, 1, ceil_div(rows, tile))

    def quantize(self, h: Rows, grouping: Grouping, out: Rows | None = None) -> Rows:
        """Quantise the dense rows of the routes that have an expert."""
        out = out or self.take_rows(torch.int8, grouping.routes, h.columns)
        rows, block, warps = requantize_tiles(size_class(grouping.routes // grouping.top_k) * grouping.top_k, h.columns)
        args = {
            "h_ptr": h.pointer,
            "experts_ptr": grouping.experts,
            "out_ptr": out.pointer,
            "scales_ptr": out.scales,
            "COLUMNS": h.columns,
            "total": grouping.routes,
            "ROWS": rows,
            "BLOCK": block,
        }
        self.add(moe_requantize, ceil_div(grouping.routes, rows), args, warps)
        return out

    def combine(
        self,
        y: Rows,
        live: Pointer | None,
        factors: Strided,
        shape: tuple[int, int],
        out: Rows,
        shared: Rows | None = None,
        active: Strided | None = None,
    ) -> None:
        """Sum the rows of y, whose `shape` is (tokens, top_k). `live` is negative for a route that does not count."""
        (tokens, top_k), (mask, mask_stride) = shape, self._optional(active, torch.bool)
        block = combine_block(size_class(tokens), out.columns)
        args = {
            "y_ptr": y.pointer,
            "shared_ptr": shared and shared.pointer,
            "experts_ptr": live,
            "weights_ptr": factors.pointer,
            "token_stride": factors.strides[0],
            "slot_stride": factors.strides[1],
            "mask_ptr": mask,
            "mask_stride": mask_stride,
            "out_ptr": out.pointer,
            "out_stride": out.stride_argument,
            "HIDDEN": out.columns,
            "TOP_K": top_k,
            "BLOCK": block,
        }
        self.add(moe_combine, tokens * ceil_div(out.columns, block), args)
