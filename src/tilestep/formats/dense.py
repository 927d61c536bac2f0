"""Float weights, in the activations' own dtype."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep._runtime.target import Target
from tilestep.formats.base import Matrix, Part, RowGroup, WeightFormat
from tilestep.formats.matmul.moe_tiles import MatvecLimits, MoeShape, MoeTiles
from tilestep.formats.matmul.torch_products import new_spare, widened_matmul

_FEW_ROWS = 3
_ARITHMETIC = MoeTiles(
    128, 256, 128, 8, 4, 256, 128, 8, 4, group_m=8, prefetch_steps=0, max_halvings=1, keep_in_l2=0, discard_from_l2=0
)
_NO_MATRIX_UNITS = MoeTiles(
    16, 64, 128, 4, 2, 64, 128, 4, 2, group_m=8, prefetch_steps=0, max_halvings=0, keep_in_l2=0, discard_from_l2=0
)


class Dense(WeightFormat):
    name = "float"
    code_dtypes = FLOATS
    runs_on_ascend = has_matvec = True
    matvec_limits = MatvecLimits(hidden_values=0, weights=2**20, top_k=8)

    @property
    def suffixes(self) -> tuple[str, ...]:
        return ("",)

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        if shape.bits == 32:
            return replace(_NO_MATRIX_UNITS, block_m=min(max(tiles.block_m, 16), 32))
        if shape.routes_per_expert < 256 or tiles.block_m != 128 or not target.supports_pdl:
            return tiles
        if shape.routes_per_expert < 1024:
            return _ARITHMETIC
        return replace(_ARITHMETIC, block_m=256, up_block_n=128, down_block_n=128, group_m=4, max_halvings=3)

    def activation_dtype(self, codes: Tensor) -> torch.dtype:
        return codes.dtype

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        return [Part((codes.dtype,), [(matrix.n, matrix.k)])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        return (floats,)

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return parts[0].to(dtype)

    def grouped_matmul(self, rows: Tensor, scales: Tensor | None, groups: Sequence[RowGroup], matrix: Matrix) -> Tensor:
        """Multiply the groups. A CPU is fastest on a few rows if it widens no weight, but then rounds sums to 16 bits.

        So it rounds them in every batch, unless a bias is still to be added. Those beyond fp16's range are kept, since
        a gate may be that large.
        """
        if not rows.is_cpu or rows.dtype == torch.float32 or groups[0].bias is not None:
            return super().grouped_matmul(rows, scales, groups, matrix)
        result = _rounded_matmuls(rows.contiguous(), groups, matrix)
        if rows.dtype == torch.float16 and not (finite := result.isfinite()).all():
            return result.where(finite, super().grouped_matmul(rows, scales, groups, matrix))
        return result.float()

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], matrix: Matrix, out: Tensor, spare: Tensor) -> None:
        widened_matmul(rows, parts[0], out, spare)


def _rounded_matmuls(rows: Tensor, groups: Sequence[RowGroup], matrix: Matrix) -> Tensor:
    sizes, weights = [group.size for group in groups], [group.parts[0] for group in groups]
    result, spare = rows.new_empty(rows.shape[0], matrix.n), None
    if max(sizes) == 1 and all(weight.stride(1) == 1 for weight in weights):  # One token, in the fewest calls.
        for weight, row, place in zip(weights, rows.unbind(), result.unbind(), strict=True):
            torch.mv(weight, row, out=place)
        return result
    for weight, size, some, place in zip(weights, sizes, rows.split(sizes), result.split(sizes), strict=True):
        if size <= _FEW_ROWS and weight.stride(1) == 1:
            torch.mm(some, weight.t(), out=place)
        else:
            spare = new_spare(rows, matrix.n, matrix.k) if spare is None else spare
            place.copy_(widened_matmul(some, weight, spare.new_empty(size, matrix.n), spare))
    return result
