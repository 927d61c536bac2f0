"""The matrix-vector kernels' tiles depend on the layer alone, so all of its small batches share them."""

from dataclasses import dataclass

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.formats.base import WeightFormat
from tilestep.formats.matmul.moe_tiles import BLOCK_SIDE
from tilestep.moe.tiles import size_class

MAX_TOKENS = 4
_LONGEST_ROW = 8192


@dataclass(frozen=True)
class MatvecTiles(Tiles):
    """A program has this many outputs, which is never more than a block of scales has rows.

    The names are part of the tuned table's format.
    """

    up_rows: int = tile_field(1, 32)
    up_warps: int = tile_field(1, 16)
    down_rows: int = tile_field(1, 32)
    down_warps: int = tile_field(1, 16)


@dataclass(frozen=True)
class MatvecShape:
    """The tiles depend on these sizes alone."""

    hidden: int
    intermediate: int
    top_k: int
    bits: int  # Of one weight.

    def suits(self, format: WeightFormat, tokens: int) -> bool:
        """The rows must fit a program's registers. A batch reads an expert once for each route, so it must be small."""
        limits, longest = format.matvec_limits, max(self.hidden, self.top_k * next_pow2(self.intermediate) // 2)
        is_wide = limits.hidden is not None and self.hidden >= limits.hidden and self.intermediate == BLOCK_SIDE
        most = MAX_TOKENS if self.top_k * self.intermediate <= limits.hidden_values and not is_wide else 1
        small = self.hidden * self.intermediate <= limits.weights and self.top_k <= (limits.top_k or self.top_k)
        return format.has_matvec and small and longest <= _LONGEST_ROW and size_class(tokens) <= most

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, "moe-matvec", self)


def choose_tiles(shape: MatvecShape, target: Target) -> MatvecTiles:
    """A program's weights fill about half of its registers, unless one token would then leave cores idle."""

    def rows(nbytes: int, columns: int, most: int = 32) -> int:
        return floor_pow2(max(min(8 * nbytes // (shape.bits * columns), most, 32), 1))

    up = rows(16384, next_pow2(shape.hidden), shape.top_k * shape.intermediate // (3 * target.cores))
    down = rows(45056, next_pow2(shape.intermediate) * shape.top_k)
    return tuned_or(MatvecTiles(up, 4, down, 4), shape.key(target))
