"""e2m1 weights, with a power of two for each 32 (MXFP4) or an e4m3 for each 16 (NVFP4)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep._core.intmath import ceil_div
from tilestep.formats.base import Matrix, Part
from tilestep.formats.inputs import E4M3, LARGEST, in_groups, scale_groups
from tilestep.formats.nibbles import FourBit, pack, unpack

_LARGEST = 6


def _encode(scaled: Tensor, k: int) -> Tensor:
    """The words of the nearest e2m1 values, from [N, groups, size]. A tie goes to the even code."""
    size = scaled.nan_to_num_(0).abs()
    # Codes 0-4 stand for 0 to 2 in halves, codes 4-6 for 2 to 4, and code 7 for 6.
    codes = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round_().clamp_(max=7)
    return pack((codes + 8 * (scaled < 0)).to(torch.uint8).flatten(1)[:, :k])


def _decode(words: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """Return the values of packed e2m1 codes. An e2m1's bits, moved into an fp16, are 2**-14 of it."""
    codes = unpack(words, k).short()
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).to(dtype).mul_(2**14)


class _E2m1(FourBit):
    oldest_sm = 80  # The codes are widened with bf16 arithmetic.

    def input_bits(self, dtype: torch.dtype) -> int:
        return 16 if dtype == torch.bfloat16 else 32  # The scales need bf16's range.


class Mxfp4(_E2m1):
    """MXFP4: e2m1 weights in groups of 32, whose scale is a byte e that stands for 2**(e - 127)."""

    name = "mxfp4"
    group_size = 32
    scale_limit_log2 = 34

    def scale_values(self, scales: Tensor) -> Tensor:
        return torch.where(scales == 255, torch.nan, (scales.float() - 127).exp2_())

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        return [self._words(matrix), Part((torch.uint8,), [(matrix.n, ceil_div(matrix.k, self.group_size))])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        groups = in_groups(floats.float(), self.group_size)
        peaks = groups.abs().amax(2)
        # The least power of two at which the peak is at most 7, and so rounds to 6 or less.
        exponents = (peaks / 7).log2_().ceil_().clamp_(-126, 127)
        scales = torch.where(peaks.isfinite(), exponents + 127, 255).to(torch.uint8)
        return _encode(groups / exponents.exp2()[..., None], matrix.k), scales

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        words, scales = parts
        powers = torch.where(scales == 255, torch.nan, (scales.to(dtype) - 127).exp2_())
        return scale_groups(_decode(words, matrix.k, dtype), powers, self.group_size)


class Nvfp4(_E2m1):
    """NVFP4: e2m1 in groups of 16 with e4m3 scales. A second scale is kept by row, since gate and up have their own."""

    name = "nvfp4"
    group_size = 16

    @property
    def suffixes(self) -> tuple[str, ...]:
        return "", "_scale", "_scale_2"

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        grid = (matrix.n, ceil_div(matrix.k, self.group_size))
        return [self._words(matrix), Part((E4M3,), [grid]), Part(FLOATS, [(matrix.n,)])]

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        groups = in_groups(floats.float(), self.group_size)
        peaks = groups.abs().amax(2)
        second = peaks.amax() / (_LARGEST * LARGEST[E4M3])
        scales = (peaks / (_LARGEST * second)).nan_to_num_(0).clamp_(max=LARGEST[E4M3]).to(E4M3)
        return _encode(groups / (scales.float() * second)[..., None], matrix.k), scales, second.repeat(matrix.n)

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        words, scales, second = parts
        return scale_groups(_decode(words, matrix.k, dtype), scales, self.group_size).mul_(second[:, None].to(dtype))
