"""The matmul steps for weight-only e4m3 blocks. A step's product is scaled in fp32 before it is added."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep.formats.gpu import kernel_fp8_block
from tilestep.formats.gpu.kernel_int8_w8a16 import dot_widened


@triton.jit
def _dot(acc: tl.tensor, tile: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    product = dot_widened(tl.zeros(acc.shape, tl.float32), tile[0], inputs, None, FORMAT)
    return tl.fma(product, tile[1].to(tl.float32)[:, None], acc)


STEPS = replace(kernel_fp8_block.STEPS, dot=_dot)
