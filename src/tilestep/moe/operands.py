"""What passes between the MoE stages: tensors as pointers and strides."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.launch import Multiple, Operands, Pointer, stride_of
from tilestep._core.plans import ALIGNMENT
from tilestep._core.target import Target
from tilestep.moe.tiles import MoeShape, MoeTiles, choose_tiles, size_class
from tilestep.moe.weights import BANKS, ExpertWeights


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
    sorted: bool = False  # The rows are in the order of their experts, and not of their routes.
    discard: bool = False  # Their one reader drops them from the cache, which leaves them undefined.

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


@dataclass(frozen=True)
class Grouping:
    """Routes in token tiles, all for one expert. Each chain has a subclass for routes that are shared out."""

    routes: int
    top_k: int
    max_tiles: int
    live: Pointer | None  # Negative for a route with no local expert. Among sorted rows, the route's row.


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

    def bank_args(self, bank: str) -> dict[str, Any]:
        """Where "w13" or "w2" and its scales lie, as the matmul kernels take it."""
        weights, first, row_stride, column_stride, aligned = self._locate(bank)
        scales, scale_first, scale_stride, _, scale_aligned = self._locate(f"{bank}_scale")
        return {
            "weight_ptr": weights,
            "scales_ptr": scales,
            "table_ptr": self.operands.pointer(f"{self.prefix}table"),
            "WEIGHT_FIRST": first,
            "WEIGHT_ROW_STRIDE": row_stride,
            "WEIGHT_COLUMN_STRIDE": column_stride,
            "WEIGHT_ALIGNED": aligned,
            "SCALE_FIRST": scale_first,
            "SCALE_STRIDE": scale_stride,
            "SCALE_ALIGNED": scale_aligned,
        }

    def _locate(self, name: str) -> tuple[Any, ...]:
        tensor, index = getattr(self.weights, name), BANKS.index(name)
        if tensor is None:
            return None, 0, 0, 0, 0
        layout = self.weights._layout(index)
        first = tensor.stride(0) if self.weights._table is None else 3 * index * self.weights.num_experts
        return self.operands.pointer(self.prefix + name, bool(layout.aligned)), first, *map(int, layout)
