"""Loading a tile of a matrix for `tl.dot`."""

import triton
import triton.language as tl

from tilestep._device.math import dot_operand


@triton.jit
def load_tile(
    ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_M, BLOCK_N] from the corner at `ptr`, with zeros past the first `rows` and `columns`."""
    down, across = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    ptrs = ptr + down.to(tl.int64) * row_stride + across.to(tl.int64) * column_stride
    return dot_operand(tl.load(ptrs, mask=(down < rows) & (across < columns), other=0))
