"""Tensors pass between the MoE's stages as pointers and strides."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import next_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import (
    Fixed,
    Launch,
    Multiple,
    Pointer,
    Typed,
    own_pointer,
    pointer,
    stride_of,
)
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import ALIGNMENT
from tilestep._runtime.rows import fast_stride
from tilestep._runtime.target import Target
from tilestep.formats.base import WeightFormat
from tilestep.formats.matmul.moe_tiles import MoeShape, MoeTiles
from tilestep.formats.matmul.operands import PartArgs, WeightArgs
from tilestep.moe.activations import Activation
from tilestep.moe.tiles import choose_tiles, has_whole_blocks, size_class
from tilestep.moe.weights import PROJECTIONS, ExpertWeights
from tilestep.moe.weights.banks import first_of


class Strided(NamedTuple):
    pointer: Pointer
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(pointer(tensor), tuple(stride_of(tensor, axis) for axis in range(tensor.dim())))

    @classmethod
    def optional(cls, tensor: Tensor | None) -> "Strided | None":
        return None if tensor is None else cls.of(tensor)


def optional_vector(pipeline: Pipeline, vector: Strided | None, dtype: torch.dtype) -> tuple[Pointer, int]:
    """Return a pointer and a stride, which is -1 for a vector that is absent. Both cases then share one kernel."""
    if vector is None:
        return pipeline.scratch(dtype, 1, aligned=False), -1
    return vector.pointer, vector.strides[0]


class Rows(NamedTuple):
    """This matrix has contiguous rows, which start on aligned addresses if their length allows it."""

    pointer: Pointer
    stride: int
    columns: int
    scales: Pointer | None = None  # [rows, groups], if the rows are quantised.
    # For a destination in the ranks' windows: where those windows lie, and how many rows go to each in turn.
    shifts: Pointer | None = None
    rows_per_rank: int | None = None
    sorted: bool = False  # The rows are in the order of their experts, and not of their routes.
    discard: bool = False  # Their one reader drops them from the L2 cache, which leaves them undefined.

    @classmethod
    def of(cls, matrix: Tensor, scales: Tensor | None = None) -> "Rows":
        """Describe a matrix that `has_fast_rows`."""
        return cls(pointer(matrix, aligned=True), stride_of(matrix), exact(matrix.shape[1]), pointer(scales, True))

    @classmethod
    def packed(cls, tensor: Tensor, columns: int, scales: Tensor | None = None) -> "Rows":
        """Describe a contiguous and aligned tensor of any shape."""
        return cls(pointer(tensor, aligned=True), columns, columns, pointer(scales, aligned=True))

    def from_row(self, first: int) -> "Rows":
        """Return the later rows of a matrix in scratch."""
        whole, row_bytes = self.pointer, self.stride * self.pointer.dtype.itemsize
        place: Any = {"offset": whole.offset + first * row_bytes, "nbytes": whole.nbytes - first * row_bytes}
        return self._replace(pointer=replace(whole, aligned=row_bytes % ALIGNMENT == 0, **place))

    @property
    def stride_argument(self) -> int | Multiple:
        return fast_stride(self.stride, self.columns, self.pointer.dtype)


class RouteArgs(NamedTuple):
    """`read_routes` takes a batch's `Routes` in this form. A negative `mask_stride` means that there is no mask."""

    ids_ptr: Pointer
    map_ptr: Pointer | None
    mask_ptr: Pointer
    num_routes: Typed
    token_stride: int
    slot_stride: int
    map_stride: int
    map_size: int
    mask_stride: int
    NUM_EXPERTS: Fixed
    TOP_K: Fixed


class Routes(NamedTuple):
    """A route is one token's choice of one expert. The mask and the map make `ids`, [tokens, top_k], local."""

    tokens: int
    top_k: int
    ids: Strided
    mask: Strided | None = None
    expert_map: Strided | None = None
    map_size: int = 0

    def args(self, pipeline: Pipeline, num_experts: int) -> RouteArgs:
        map_ptr, (map_stride,) = self.expert_map or (None, (0,))
        mask_ptr, mask_stride = optional_vector(pipeline, self.mask, torch.bool)
        return RouteArgs(
            self.ids.pointer, map_ptr, mask_ptr, Typed(self.tokens * self.top_k, "i32"), self.ids.strides[0],
            self.ids.strides[1], map_stride, self.map_size, mask_stride, Fixed(num_experts), Fixed(self.top_k),
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Grouping:
    """These routes are grouped into tiles, each of one expert. In this base class all go to expert 0, in order."""

    num_routes: int
    top_k: int
    max_tiles: int
    # For each route, a negative number if it has no local expert. Otherwise its expert or, among sorted rows, its row.
    route_experts: Pointer | None
    shared_routes: int | None = field(default=None, kw_only=True)  # The shared expert's, if they follow the others.

    @property
    def all_routes(self) -> int:
        return self.num_routes if self.shared_routes is None else self.num_routes + self.shared_routes


def suits_prefill_kernel(weights: ExpertWeights, target: Target) -> bool:
    usual = weights.gated and not (weights.interleaved or weights._layout.biased)
    return usual and has_whole_blocks(weights._format, weights.hidden_size, weights.intermediate_size, target)


@dataclass(frozen=True)
class PlannedExperts:
    """The stages take a layer's weights and activation with the tiles for this size class."""

    weights: ExpertWeights
    activation: Activation
    tiles: MoeTiles
    shared: "PlannedExperts | None" = None  # The shared expert, if the kernels take it as expert -1.

    @classmethod
    def of(
        cls,
        weights: ExpertWeights,
        activation: Activation,
        tokens: int,
        top_k: int,
        global_experts: int,
        target: Target,
    ) -> "PlannedExperts":
        """`global_experts` is the number of experts, on all ranks, that the tokens choose among."""
        format = weights._format
        format.check_target(target)
        sizes = (weights.hidden_size, weights.intermediate_size, max(global_experts, 1), top_k)
        shape = MoeShape(*sizes, format.name, format.bits(first_of(weights.w13)), size_class(tokens))
        return cls(weights, activation, choose_tiles(shape, target, suits_prefill_kernel(weights, target)))

    @property
    def format(self) -> WeightFormat:
        return self.weights._format

    @property
    def bits(self) -> int:
        return self.format.bits(first_of(self.weights.w13))

    def with_shared(self, shared: "PlannedExperts") -> "PlannedExperts | None":
        """Return these experts with the shared one as expert -1, if it differs from them only in its address."""

        def traits(experts: PlannedExperts) -> Any:
            weights = experts.weights
            parts = [experts._part(name) for name in weights._layout.bank_names()]
            strides = [(part.ptr.dtype, part.row_stride, part.column_stride, part.aligned) for part in parts]
            return weights._layout, weights.intermediate_size, strides

        stacked = self.weights._table is None and shared.weights._table is None
        return replace(self, shared=shared) if stacked and traits(self) == traits(shared) else None

    def weight_args(self, projection: str) -> WeightArgs:
        """Return where the tensors of "w13" or "w2" lie."""
        matrix, parts = self.weights._matrix(projection), [self._part(projection + end) for end in self.format.suffixes]
        gate_rows = matrix.n // 2 if matrix.gated else 0
        return WeightArgs(tuple(parts), pointer(self.weights._table), Fixed(gate_rows), Fixed(matrix.interleaved))

    def bias_args(self, projection: str) -> PartArgs | None:
        return self._part(f"{projection}_bias") if self.weights._layout.biased else None

    def _part(self, name: str) -> PartArgs:
        index = self.weights._layout.bank_names().index(name)
        bank, table_offset = self.weights._banks[index], 3 * self.weights.num_experts * index
        column_stride = bank.stride(2) if bank.dim() > 2 and (name in PROJECTIONS or bank.shape[2] > 1) else 0
        constants = (self.shared is not None, bank.stride(0), table_offset, bank.stride(1), column_stride, bank.aligned)
        return PartArgs(
            pointer(bank, bank.aligned),
            self.shared._part(name).ptr if self.shared else Fixed(0),
            *map(Fixed, constants),
        )


class Layer(NamedTuple):
    """A regime is given one call of `fused_moe` or `moe_block` in this form."""

    x: Rows
    routes: Routes
    topk_weights: Strided
    routed: PlannedExperts
    shared: PlannedExperts | None
    out: Rows
    counts: Strided | None
    shared_weight: Strided | None = None
    # Only `moe_block` has these two. The regime must run the top-k, which fills the ids and `topk_weights`, and must
    # multiply the shared expert's result by sigmoid(x . shared_gate).
    select: Launch | None = None
    shared_gate: Tensor | None = None
    quantized: Rows | None = None  # x as the routed experts take it, if the launch that made x has stored that too.

    def with_gate_scratch(self, pipeline: Pipeline) -> "Layer":
        """Return the layer with room for its gate's results as `shared_weight`, if it has a gate."""
        if self.shared_gate is None:
            return self
        return self._replace(shared_weight=Strided(pipeline.scratch(torch.float32, self.routes.tokens), (1,)))

    def gate_args(self) -> dict[str, Any]:
        """Return the arguments of `gate_token`."""
        return {
            "x_ptr": self.x.pointer,
            "x_stride": self.x.stride_argument,
            "gate_ptr": own_pointer(self.shared_gate),
            "shared_weight_ptr": self.shared_weight and self.shared_weight.pointer,
            "GATE_STRIDE": stride_of(self.shared_gate, -1),
            "HIDDEN": self.x.columns,
            "GATE_BLOCK": min(next_pow2(self.x.columns), 2048),
        }
