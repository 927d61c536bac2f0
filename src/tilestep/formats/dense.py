"""Float weights, in the activations' own dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.base import Matrix, Part, WeightFormat

_FEW_ROWS = 32


class Dense(WeightFormat):
    name = "float"
    code_dtypes = FLOATS
    runs_on_ascend = has_matvec = True

    @property
    def suffixes(self) -> tuple[str, ...]:
        return ("",)

    def activation_dtype(self, codes: Tensor) -> torch.dtype:
        return codes.dtype

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        return [Part((codes.dtype,), [(matrix.n, matrix.k)])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        return (floats,)

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return parts[0].to(dtype)

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], matrix: Matrix, out: Tensor, spare: Tensor) -> None:
        widened_matmul(rows, parts[0], out, spare)


def widened_matmul(rows: Tensor, weight: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """Multiply in fp32. The weight is widened a block of rows at a time into `spare`, which stays in a CPU's cache."""
    rows, step = rows.float(), len(spare)
    blocks = [(weight, out)] if len(weight) == step else zip(weight.split(step), out.split(step, 1), strict=True)
    for block, place in blocks:
        widened = block
        if block.dtype != spare.dtype or not block.is_contiguous():
            widened = (spare if len(block) == step else spare[: len(block)]).copy_(block)
        if 1 < len(rows) <= _FEW_ROWS:  # With the weights on the left this takes 0.6 of the time, on AVX2.
            place.copy_(torch.mm(widened, rows.t()).t())
        else:
            torch.mm(rows, widened.t(), out=place)
    return out
