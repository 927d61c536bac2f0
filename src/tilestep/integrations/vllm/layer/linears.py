"""Reading one of vLLM's linear layers as a `Projection`, with no copy."""

from typing import Any

from torch import Tensor

from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.integrations.common.tally import Declined
from tilestep.linear.projection import Projection

# vLLM's kernels that leave a quantised weight and its scales in order, if perhaps transposed, and their formats.
_KERNELS = {
    "CutlassInt8ScaledMMLinearKernel": "int8",
    "TritonInt8ScaledMMLinearKernel": "int8",
    "CutlassFP8ScaledMMLinearKernel": "fp8",
    "CutlassFp8BlockScaledMMKernel": "fp8_block",
    "DeepGemmFp8BlockScaledMMKernel": "fp8_block",
    "FlashInferFp8BlockScaledMMKernel": "fp8_block",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "fp8_block",
    "TritonFp8BlockScaledMMKernel": "fp8_block",
}
# These methods only run the layer's scheme. Others that wrap one do more, such as rotating the inputs.
_SCHEME_RUNNERS = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")


def is_float_linear(linear: Any) -> bool:
    return type(linear.quant_method).__name__ in ("UnquantizedLinearMethod", "_GateLinearMethod")


def kernel_of(linear: Any) -> Any:
    method = linear.scheme if type(linear.quant_method).__name__ in _SCHEME_RUNNERS else linear.quant_method
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", method)


def format_of(linear: Any, what: str) -> WeightFormat:
    """Raises Declined, calling the layer `what`, if vLLM will repack its weight."""
    if is_float_linear(linear):
        return FORMATS["float"]
    if (kernel := type(kernel_of(linear)).__name__) not in _KERNELS:
        raise Declined(f"{what} is laid out for {kernel}")
    return Fp8Block.of(linear.weight_block_size) if _KERNELS[kernel] == "fp8_block" else FORMATS[_KERNELS[kernel]]


def weight_of(linear: Any) -> Tensor:
    """[outputs, inputs]. Raises Declined for a weight that vLLM has padded."""
    weight = linear.weight if linear.weight.stride(-1) == 1 else linear.weight.t()
    if weight.shape != (linear.output_size_per_partition, linear.input_size_per_partition):
        raise Declined("a linear layer's weight is padded")
    return weight


def projection_of(linear: Any, key: str) -> Projection:
    """Ask at each call, since offloading and reloading bring new tensors."""
    weight, scale = weight_of(linear), None
    if key != "float":
        scale = linear.weight_scale_inv if hasattr(linear, "weight_scale_inv") else linear.weight_scale
        if key in ("fp8", "int8") and scale.numel() == 1:
            scale = scale.reshape(1).expand(len(weight))
    return Projection._unchecked(key, weight, scale, linear.bias)
