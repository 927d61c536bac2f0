"""The matmul steps for 8-bit weights with a scale for each row, which are widened to the inputs' dtype in registers."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.math import dot_operand
from tilestep.formats.gpu import kernel_int8
from tilestep.formats.gpu.kernel_nibbles import finished


@triton.jit
def dot_widened(
    acc: tl.tensor, codes: tl.tensor, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr
) -> tl.tensor:
    """Add the product with the codes. bf16 and fp16 hold every int8 and every e4m3 exactly."""
    inputs = dot_operand(inputs)
    return finished(tl.dot(dot_operand(codes).to(inputs.dtype), inputs, acc, input_precision="ieee"), FORMAT)


STEPS = replace(kernel_int8.STEPS, dot=dot_widened)
