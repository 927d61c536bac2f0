"""Float weights, in the activations' own dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.base import Matrix, Part, WeightFormat

_FEW_ROWS = 32
_ROWS_APART = 2  # A CPU multiplies up to this many rows faster one by one.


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

    def grouped_matmul(
        self, rows: Tensor, scales: Tensor | None, weights: Sequence[Sequence[Tensor]], sizes: list[int], matrix: Matrix
    ) -> Tensor:
        """A CPU multiplies a few rows fastest if it widens no weight, but then rounds the fp32 sums to x's dtype.

        So it rounds them in every batch. Those beyond fp16's range are kept, since a gate may be that large.
        """
        if rows.is_cpu and sum(sizes) <= _ROWS_APART * len(sizes) and all(w.stride(1) == 1 for (w,) in weights):
            result = rows.new_empty(rows.shape[0], matrix.n)
            for_each_row = [weight for (weight,), size in zip(weights, sizes, strict=True) for _ in range(size)]
            for weight, row, place in zip(for_each_row, rows.contiguous().unbind(), result.unbind(), strict=True):
                torch.mv(weight, row, out=place)
            if rows.dtype != torch.float16 or result.isfinite().all():
                return result.float()
        sums = super().grouped_matmul(rows, scales, weights, sizes, matrix)
        if not rows.is_cpu:
            return sums
        rounded = sums.to(rows.dtype)
        return sums.copy_(rounded.where(rounded.isfinite(), sums) if rows.dtype == torch.float16 else rounded)

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], matrix: Matrix, out: Tensor, spare: Tensor) -> None:
        widened_matmul(rows, parts[0], out, spare)


def widened_matmul(rows: Tensor, weight: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """Multiply in fp32. The weight is widened a block of rows at a time into `spare`, which stays in a CPU's cache.

    Autocast leaves alone a matmul that is given its `out`.
    """
    rows, count, step = rows.float(), rows.shape[0], spare.shape[0]
    whole = weight.shape[0] == step
    for block, place in [(weight, out)] if whole else zip(weight.split(step), out.split(step, 1), strict=True):
        widened = block
        if block.dtype != spare.dtype or not block.is_contiguous():
            widened = (spare if block.shape[0] == step else spare[: block.shape[0]]).copy_(block)
        if count <= _ROWS_APART:
            for number in range(count):
                torch.mv(widened, rows[number], out=place[number])
        elif count <= _FEW_ROWS:  # With the weights on the left this takes 0.6 of the time, on AVX2.
            place.copy_(torch.mm(widened, rows.t(), out=rows.new_empty(0)).t())
        else:
            torch.mm(rows, widened.t(), out=place)
    return out
