"""The matmul steps for weight-only e4m3 with a scale for each row. They are those of weight-only int8."""

from tilestep.formats.gpu import kernel_int8_w8a16

STEPS = kernel_int8_w8a16.STEPS
