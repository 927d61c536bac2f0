"""The matmul steps for int8 weights: those of float weights, and then each row's scale."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep.formats.gpu import kernel_float


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Find the expert's weights and load its scales, early enough that the product hides their latency."""
    ptr, row_stride, column_stride = locate_part(weights.parts[0], weights.table_ptr, expert_id)
    scales_ptr, scale_stride, _ = locate_part(weights.parts[1], weights.table_ptr, expert_id)
    return ptr, row_stride, column_stride, tl.load(scales_ptr + rows * scale_stride)


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * expert[3].to(tl.float32)[:, None]


STEPS = replace(kernel_float.STEPS, name="int8", locate=_locate, finish=_finish)
