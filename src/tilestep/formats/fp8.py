"""e4m3 weights with a scale for each row or for each block. Activations are quantised to e4m3 too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, Unsupported
from tilestep._core.intmath import ceil_div
from tilestep._runtime.target import Target
from tilestep.formats.base import Matrix, Part, WeightFormat
from tilestep.formats.inputs import E4M3, LARGEST, InputFormat, in_groups, scale_groups
from tilestep.formats.int8 import RowScaled
from tilestep.formats.matmul.moe_tiles import BLOCK_SIDE, MatvecLimits, MoeShape, MoeTiles

BLOCK_SIDES = (32, 64, 128)
# Hopper's FP8 instructions keep about 14 bits of a sum. That moves some hidden values by a whole step of e4m3.
_TOLERANCE, _MEDIAN_TOLERANCE = 0.04, 0.015
_SMALL_MATRIX = 2048 * 512  # One projection of an expert of Qwen3.5-35B.
_WIDE_SHARD = 4096  # The hidden size of Qwen3.5-397B, whose experts are one block wide on each of eight ranks.


def widen(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `codes.to(dtype)`, but faster on a CPU. An e4m3's bits, moved into an fp16, are 1/256 of it."""
    if not codes.is_cpu:
        return codes.to(dtype)
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    bits |= (bits + 0x80).bitwise_and_(0x4000)  # Only a NaN carries into the exponent's top bit, and so stays one.
    return bits.view(torch.float16).to(dtype).mul_(256)


class Fp8(RowScaled):
    name = "fp8"
    code_dtypes = (E4M3,)
    has_matvec = True
    tolerance, median_tolerance = _TOLERANCE, _MEDIAN_TOLERANCE

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        return tiles.for_wgmma()

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        codes, scales = parts
        return widen(codes, dtype).mul_(scales.reshape(-1, 1))


@dataclass(frozen=True)
class Fp8Block(WeightFormat):
    """e4m3 with a scale for each block, gate's before up's. 2 x 192 rows in blocks of 128 have 4 rows of scales."""

    name = "fp8_block"
    code_dtypes = (E4M3,)
    has_matvec = True
    matvec_limits = MatvecLimits(hidden_values=2048, hidden=_WIDE_SHARD)
    tolerance, median_tolerance = _TOLERANCE, _MEDIAN_TOLERANCE

    block_n: int = 128
    block_k: int = 128

    @classmethod
    def of(cls, shape: object, argument: str = "block_shape") -> "Fp8Block":
        if not isinstance(shape, (list, tuple)) or len(shape) != 2 or not all(side in BLOCK_SIDES for side in shape):
            raise Unsupported(f"{argument} is {shape!r}; expected two sides, each 32, 64 or 128")
        return cls(int(shape[0]), int(shape[1]))

    @property
    def inputs(self) -> InputFormat | None:
        return InputFormat(E4M3, self.block_k)

    @property
    def max_block_k(self) -> int:
        return self.block_k

    @property
    def has_prefill_matmul(self) -> bool:
        return self.inputs is not None and self.block_n == self.block_k == BLOCK_SIDE

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        """A step ends with its group of inputs, and has a sum of its own, which takes more registers."""
        tiles, up = tiles.for_wgmma(), (64, 256, 4, 3)
        if tiles.block_m > 32:
            if not whole_blocks:
                return replace(tiles, block_m=64)
            return replace(tiles, up_warps=8, down_warps=8, up_stages=4, down_stages=3, max_halvings=1, group_m=8)
        is_small = shape.intermediate > BLOCK_SIDE and shape.hidden * shape.intermediate <= _SMALL_MATRIX
        if (
            2 <= shape.tokens <= 8
            and target.is_large
            and shape.intermediate == BLOCK_SIDE
            and shape.hidden >= _WIDE_SHARD
        ):
            halves = 1 if shape.tokens <= 4 else 2  # An expert has few rows, so the fewest tokens take smaller tiles.
            return replace(tiles, block_m=8).with_matmuls((32 * halves, 256, 2 * halves, 6), (128 * halves, 128, 4, 2))
        if shape.tokens == 4 and is_small and target.is_large:  # Few programs must keep the memory busy.
            return replace(tiles, block_m=8, up_stages=6)
        if 16 <= shape.tokens <= 64 and is_small and target.is_large and shape.routes_per_expert <= 2:
            return replace(tiles, block_m=8, up_stages=3, down_stages=2)  # Few experts have over 8 routes.
        if tiles.prefetch_steps:
            return tiles
        if shape.is_large:
            return replace(tiles, group_m=2).with_matmuls(up, up)
        if shape.intermediate <= BLOCK_SIDE:  # The second matmul has one step, so a program takes more rows.
            return tiles.with_matmuls(up, (256, 128, 4, 2))
        return replace(tiles, up_stages=3)

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        halves = 2 if matrix.gated else 1
        grid = (halves * ceil_div(matrix.n // halves, self.block_n), ceil_div(matrix.k, self.block_k))
        return [Part(self.code_dtypes, [(matrix.n, matrix.k)]), Part(FLOATS, [grid])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        groups = in_groups(floats.float(), self.block_k)
        row_peaks = matrix.halves(groups.abs().amax(2))
        scales = torch.cat([in_groups(half.t(), self.block_n).amax(2).t() for half in row_peaks]) / LARGEST[E4M3]
        scaled = (groups / self._by_row(scales, matrix)[..., None]).nan_to_num_(0).clamp_(-448, 448)
        return scaled.flatten(1)[:, : matrix.k].to(E4M3).contiguous(), scales.contiguous()

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        codes, scales = parts
        return scale_groups(widen(codes, dtype), self._by_row(scales, matrix), self.block_k)

    def _by_row(self, scales: Tensor, matrix: Matrix) -> Tensor:
        """The grid, with a row of scales for each row of codes."""
        result = scales.new_empty(matrix.n, scales.shape[1])
        for rows, grid in zip(matrix.halves(result), scales.chunk(2 if matrix.gated else 1), strict=True):
            rows.copy_(grid.repeat_interleave(self.block_n, 0)[: len(rows)])
        return result
