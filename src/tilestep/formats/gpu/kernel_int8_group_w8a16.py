"""The matmul steps for weight-only int8 in groups. They are those of e4m3 blocks, with a row of scales for each row."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep.formats.gpu import kernel_fp8_block_w8a16


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    ptr, row_stride, column_stride = locate_part(weights.parts[0], weights.table_ptr, expert_id)
    scales_ptr, scale_row_stride, scale_stride = locate_part(weights.parts[1], weights.table_ptr, expert_id)
    return ptr, row_stride, column_stride, scales_ptr + rows * scale_row_stride, scale_stride


STEPS = replace(kernel_fp8_block_w8a16.STEPS, locate=_locate)
