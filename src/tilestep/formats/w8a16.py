"""Weight-only 8-bit formats: int8 or e4m3 weights that meet the activations as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, Unsupported
from tilestep._core.intmath import ceil_div
from tilestep._runtime.target import Target
from tilestep.formats.base import Matrix, Part, WeightFormat
from tilestep.formats.fp8 import BLOCK_SIDES, Fp8, Fp8Block
from tilestep.formats.inputs import InputFormat, scale_groups
from tilestep.formats.int8 import RowScaled
from tilestep.formats.matmul.moe_tiles import MoeShape, MoeTiles


class WeightOnly(WeightFormat):
    """A format whose kernels widen the codes exactly to the activations' dtype, and scale the sums in fp32."""

    tolerance: ClassVar[float] = 0
    median_tolerance: ClassVar[float] = 0

    @property
    def inputs(self) -> None:
        return None

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        return replace(tiles, block_m=min(max(tiles.block_m, 16), 64))  # The widened weights take registers.


class _RowsWeightOnly(WeightOnly):
    @property
    def max_block_k(self) -> int:
        return 128  # A step's weights are widened into registers.


class Int8W8A16(_RowsWeightOnly, RowScaled):
    """Weight-only int8 with a scale for each row. It has no matvec kernels, which would spill as they widened it."""

    name = "int8_w8a16"
    code_dtypes = (torch.int8,)


class Fp8W8A16(_RowsWeightOnly, Fp8):
    name = "fp8_w8a16"


class Fp8BlockW8A16(WeightOnly, Fp8Block):
    name = "fp8_block_w8a16"
    matvec_limits = Fp8.matvec_limits


@dataclass(frozen=True)
class Int8GroupW8A16(WeightOnly):
    """Weight-only int8 with a scale for each group of inputs in a row. A row's last group may be short."""

    name = "int8_group_w8a16"
    code_dtypes = (torch.int8,)

    group_size: int = 128

    def __post_init__(self) -> None:
        if type(self.group_size) is not int or self.group_size not in (16, *BLOCK_SIDES):
            raise Unsupported(
                f'group_size is {self.group_size!r}; expected 16, 32, 64 or 128, or "int8_w8a16" for whole rows'
            )

    @property
    def block_k(self) -> int:
        """The kernels read a group as a block of one row."""
        return self.group_size

    @property
    def max_block_k(self) -> int:
        return self.group_size

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        grid = (matrix.n, ceil_div(matrix.k, self.group_size))
        return [Part(self.code_dtypes, [(matrix.n, matrix.k)]), Part(FLOATS, [grid])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        codes, scales = InputFormat(torch.int8, self.group_size).quantize(floats)
        return codes.contiguous(), scales.contiguous()

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        codes, scales = parts
        return scale_groups(codes.to(dtype), scales, self.group_size)
