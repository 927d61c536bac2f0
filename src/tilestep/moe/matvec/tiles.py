"""Tiles for the kernels of a few tokens. They depend on the layer alone, so all of its small batches share them."""

from dataclasses import dataclass

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.moe.tiles import LARGE_MATRIX, size_class

MAX_TOKENS = 4
# Weights that are wider than 8 bits gain only at one token, with matrices and routes up to these.
_SMALL_MATRIX, _FEW_ROUTES = 2**20, 8
_LONGEST_ROW = 8192
# With more hidden values than this for a token, several tokens are faster in the tiled kernels.
_FEW_HIDDEN_VALUES = 4096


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
    """What the tiles depend on."""

    hidden: int
    intermediate: int
    top_k: int
    bits: int  # Of one weight.

    def suits(self, tokens: int) -> bool:
        """The rows must fit a program's registers. A batch reads an expert once for each route, so it must be small."""
        longest = max(self.hidden, self.top_k * next_pow2(self.intermediate) // 2)
        weights = self.hidden * self.intermediate
        if self.bits <= 8:
            most = MAX_TOKENS if self.top_k * self.intermediate <= _FEW_HIDDEN_VALUES else 1
            gains = size_class(tokens) <= most and weights <= LARGE_MATRIX
        else:
            gains = size_class(tokens) <= 1 and weights <= _SMALL_MATRIX and self.top_k <= _FEW_ROUTES
        return gains and longest <= _LONGEST_ROW

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, "moe-matvec", self)


def choose_tiles(shape: MatvecShape, target: Target) -> MatvecTiles:
    """A program's weights fill about half of its registers, unless one token would then leave cores idle."""

    def rows(nbytes: int, columns: int, most: int = 32) -> int:
        return floor_pow2(max(min(8 * nbytes // (shape.bits * columns), most, 32), 1))

    up = rows(16384, next_pow2(shape.hidden), shape.top_k * shape.intermediate // (3 * target.cores))
    down = rows(45056, next_pow2(shape.intermediate) * shape.top_k)
    return tuned_or(MatvecTiles(up, 4, down, 4), shape.key(target))
