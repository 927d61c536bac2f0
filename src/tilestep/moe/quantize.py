"""Symmetric int8 quantisation of rows, in plain PyTorch."""

import torch
from torch import Tensor


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [..., n] and its fp32 scale [..., 1]. A row with NaN or infinity gives zeros and keeps that as its scale."""
    values = values.float()
    peak = values.abs().amax(-1, keepdim=True)
    # Between a tensor and a number, PyTorch multiplies by a reciprocal, which rounds twice.
    limit = torch.full_like(peak, 127)
    scaled = (values * (limit / peak)).nan_to_num_(0, 0, 0)
    return scaled.round_().to(torch.int8), peak / limit
