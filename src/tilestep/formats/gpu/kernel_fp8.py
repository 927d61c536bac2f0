"""The matmul steps for e4m3 weights with a scale for each row. They are int8's, since `dot_operand` takes e4m3."""

from tilestep.formats.gpu import kernel_int8

STEPS = kernel_int8.STEPS
