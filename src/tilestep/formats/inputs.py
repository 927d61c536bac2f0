"""Symmetric quantisation of rows, for activations and for weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div

E4M3 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127, E4M3: 448}


class InputFormat(NamedTuple):
    """int8 or e4m3 codes, with an fp32 scale for each `group_size` values of a row, or with 0 for the whole row."""

    dtype: torch.dtype
    group_size: int = 0

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size) if self.group_size else 1

    def quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Codes [rows, columns] and scales [rows, groups]."""
        codes, scales = quantize_rows(in_groups(values, self.group_size), self.dtype)
        return codes.flatten(1)[:, : values.shape[1]], scales[..., 0]


def quantize_rows(values: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Codes [..., n] and an fp32 scale [..., 1]. A row with NaN or infinity gives zeros and keeps that as its scale."""
    values = values.float()
    peak = values.abs().amax(-1, keepdim=True)
    # Between a tensor and a number, PyTorch multiplies by a reciprocal, which rounds twice.
    limit = torch.full_like(peak, LARGEST[dtype])
    scaled = (values * (limit / peak)).nan_to_num_(0, 0, 0)
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), peak / limit


def in_groups(values: Tensor, size: int) -> Tensor:
    """[rows, groups, size], with zeros to fill the last group. A size below 1 makes each row one group."""
    if size < 1:
        return values[:, None]
    missing = -values.shape[1] % size
    padded = torch.nn.functional.pad(values, (0, missing)) if missing else values
    return padded.unflatten(1, (padded.shape[1] // size, size))


def scale_groups(values: Tensor, scales: Tensor, size: int) -> Tensor:
    """Multiply each group of `size` columns by its scale, in place where `values` needs no padding."""
    return in_groups(values, size).mul_(scales[..., None].to(values.dtype)).flatten(1)[:, : values.shape[1]]
