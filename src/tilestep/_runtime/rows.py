"""Activations whose rows a kernel can read in wide loads."""

from typing import Any

import torch
from torch import Tensor

from tilestep._core.sizes import exact
from tilestep._runtime.launch import Multiple, is_aligned, pointer, stride_of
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


def rows_of(matrix: Tensor | None) -> tuple[Any, Any]:
    """The pointer and the row stride of a matrix that `has_fast_rows`, as a kernel's arguments."""
    if matrix is None:
        return None, None
    return pointer(matrix, aligned=True), fast_stride(stride_of(matrix), exact(matrix.shape[1]), matrix.dtype)
