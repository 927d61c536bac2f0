"""W8A8: symmetric int8 weights with a scale for each row, and activations that are quantised for each token."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.base import Matrix, Part, RowGroup, WeightFormat
from tilestep.formats.inputs import InputFormat, quantize_rows
from tilestep.formats.matmul.torch_products import widened_matmul

_EXACT_SUM = 2**24  # fp32 holds every integer up to this.
_EXACT_TERMS = _EXACT_SUM // (128 * 128)


class RowScaled(WeightFormat):
    """One code for each weight, and one scale for each row."""

    @property
    def inputs(self) -> InputFormat | None:
        return InputFormat(self.code_dtypes[0])

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        return [Part(self.code_dtypes, [(matrix.n, matrix.k)]), Part(FLOATS, [(matrix.n,), (matrix.n, 1)])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        codes, scales = quantize_rows(floats, self.code_dtypes[0])
        return codes.contiguous(), scales[:, 0]

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        codes, scales = parts
        return codes.to(dtype).mul_(scales.reshape(-1, 1))


class Int8(RowScaled):
    name = "int8"
    code_dtypes = (torch.int8,)
    batch_invariant = True
    runs_on_ascend = True
    oldest_sm = 80
    # fp32 and float64 now and then put one hidden value on different sides of a rounding boundary.
    tolerance = 1 / 127

    def grouped_matmul(self, rows: Tensor, scales: Tensor | None, groups: Sequence[RowGroup], matrix: Matrix) -> Tensor:
        """Multiply in fp32 where that is exact. Most codes are far below 127, so it usually is even for long rows."""
        if not (rows.is_cpu and _has_int8_dot()):
            floats = rows.float()
            if matrix.k <= _EXACT_TERMS or floats.abs().sum(1).max() <= _EXACT_SUM // 128:
                rows = floats
        return super().grouped_matmul(rows, scales, groups, matrix)

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], matrix: Matrix, out: Tensor, spare: Tensor) -> None:
        """Store the scaled product in `out`. The rows are int8, or fp32 if all their sums are exact in it."""
        codes, scales = parts
        multiply = widened_matmul if rows.is_floating_point() else _exact_matmul
        torch.mul(multiply(rows, codes, out, spare), scales.flatten().float(), out=out)


@cache
def _has_int8_dot() -> bool:
    """Return whether the CPU has VNNI. Without it, `torch._int_mm` is several times slower than an fp32 matmul."""
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.cpu, "_is_vnni_supported", bool)())


def _exact_matmul(rows: Tensor, codes: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """Return the integer product as a new int32 tensor, using `out` and `spare` as scratch."""
    if rows.is_cpu and _has_int8_dot() and codes.is_contiguous() and min(codes.shape) > 1:
        return torch._int_mm(rows, codes.t())
    acc = torch.zeros_like(out, dtype=torch.int32)
    for some_rows, some_codes, room in zip(
        *(part.split(_EXACT_TERMS, 1) for part in (rows, codes, spare)), strict=True
    ):
        acc += widened_matmul(some_rows, some_codes, out, room).int()
    return acc
