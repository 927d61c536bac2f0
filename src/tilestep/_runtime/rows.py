"""Activations whose rows a kernel can read in wide loads."""

import torch
from torch import Tensor

from tilestep._runtime.launch import Multiple, is_aligned, stride_of
from tilestep._runtime.plans import ALIGNMENT


def has_fast_rows(matrix: Tensor) -> bool:
    """Whether a matrix that a planner was given has contiguous rows, aligned if their length allows it."""
    size = matrix.element_size()
    aligned_rows = matrix.shape[1] * size % ALIGNMENT != 0 or stride_of(matrix) * size % ALIGNMENT == 0
    return bool(matrix.stride(1) == 1 and is_aligned(matrix) and aligned_rows)


def packed_like(matrix: Tensor) -> Tensor:
    return torch.empty_like(matrix, memory_format=torch.contiguous_format)


def fast_stride(stride: int, columns: int, dtype: torch.dtype) -> int | Multiple:
    """The row stride of a matrix that `has_fast_rows`, as a kernel's argument."""
    lanes = ALIGNMENT // dtype.itemsize
    return stride if columns % lanes else Multiple(stride, lanes)
