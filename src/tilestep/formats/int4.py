"""4-bit integers with a scale, and perhaps a zero point, for each group of inputs. Activations stay as they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, Unsupported
from tilestep._core.intmath import ceil_div
from tilestep._runtime.target import Target
from tilestep.formats.base import Matrix, Part
from tilestep.formats.inputs import in_groups
from tilestep.formats.nibbles import RUN, FourBit, pack, unpack
from tilestep.formats.nibbles import SYMMETRIC_ZERO as SYMMETRIC_ZERO

WHOLE_ROW = -1
GROUP_SIZES = (16, 32, 64, 128, WHOLE_ROW)


def our_group_size(size: int) -> int:
    """Return the group size that serves a checkpoint's. A group of 96, for example, becomes three of 32."""
    return size if size == WHOLE_ROW else math.gcd(size, 128)


@dataclass(frozen=True)
class Int4(FourBit):
    """int4 in groups, where a weight is (nibble - zero) x scale. A row's last group may be short."""

    name = "int4"
    scale_limit_log2 = 26

    group_size: int = 128
    zero_points: int = 0  # 1 if each group has its own, as a uint8.

    def __post_init__(self) -> None:
        if type(self.group_size) is not int or self.group_size not in GROUP_SIZES:
            raise Unsupported(f"group_size is {self.group_size!r}; expected 16, 32, 64, 128, or -1 for a whole row")

    @property
    def suffixes(self) -> tuple[str, ...]:
        return ("", "_scale", "_zero_point") if self.zero_points else ("", "_scale")

    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        grid = [(matrix.n, 1 if self.group_size == WHOLE_ROW else ceil_div(matrix.k, self.group_size))]
        return [self._words(matrix), Part(FLOATS, grid), Part((torch.uint8,), grid)][: len(self.suffixes)]

    def matmul_steps(self, target: Target, input_dtype: torch.dtype | None = None) -> Any:
        from tilestep.formats.gpu.kernel_int4 import STEPS, SYMMETRIC_BF16_STEPS  # It imports Triton.

        # A word holds inputs from all over its run, so those steps need groups of whole runs.
        whole_runs = self.group_size == WHOLE_ROW or self.group_size % RUN == 0
        fast = input_dtype == torch.bfloat16 and not self.zero_points and whole_runs and target.has_wgmma
        return (SYMMETRIC_BF16_STEPS if fast else STEPS).given(self, target)

    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        groups = in_groups(floats.float(), self.group_size)
        low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        # The levels reach -8 and 7, so a peak of 7.5 steps is off by at most half a step on either side.
        scales = ((high - low) / 15 if self.zero_points else torch.maximum(high, -low) / 7.5).to(floats.dtype)
        zeros = (-low / scales).nan_to_num_(0).round_().clamp_(0, 15) if self.zero_points else SYMMETRIC_ZERO
        nibbles = (groups / scales).nan_to_num_(0).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
        parts = pack(nibbles.flatten(1)[:, : matrix.k]), scales[..., 0]
        return (*parts, zeros[..., 0].to(torch.uint8)) if isinstance(zeros, Tensor) else parts

    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        groups = in_groups(unpack(parts[0], matrix.k), self.group_size).to(dtype)
        groups -= parts[2][..., None].to(dtype) if self.zero_points else SYMMETRIC_ZERO
        return groups.mul_(parts[1][..., None].to(dtype)).flatten(1)[:, : matrix.k]
