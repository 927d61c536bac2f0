"""Reading one of vLLM's linear layers as a `Projection`. Only 4-bit weights need a copy."""

from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.copies import copy_of, drop_copy
from tilestep.integrations.vllm.counting import logger
from tilestep.linear.projection import Projection


def is_float_linear(linear: Any) -> bool:
    return any(kind.is_class_of(linear.quant_method) for kind in symbols.FLOAT_LINEAR_METHODS)


def kernel_of(linear: Any) -> Any:
    method = linear.quant_method
    if any(kind.is_class_of(method) for kind in symbols.SCHEME_RUNNERS):
        method = linear.scheme
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", method)


def kernel_names(*linears: Any) -> str:
    return " ".join(type(kernel_of(linear)).__name__ for linear in linears)


def format_of(linear: Any, what: str) -> WeightFormat:
    """Raises Unsupported, calling the layer `what`, if vLLM will repack its weight or is more exact than we are."""
    if is_float_linear(linear):
        return FORMATS["float"]
    kernel = kernel_of(linear)
    name = next((name for kind, name in symbols.LINEAR_KERNELS.items() if kind.is_class_of(kernel)), None)
    if name is None:
        logger.debug("%s is laid out for %s", what, type(kernel).__name__)
        raise Unsupported(reasons.own_layout(what))
    if name == "int8" and not kernel.config.input_symmetric:
        raise Unsupported(reasons.asymmetric_inputs(what))
    return Fp8Block.of(linear.weight_block_size) if name == "fp8_block" else FORMATS[name]


def has_static_inputs(linear: Any) -> bool:
    """Whether vLLM quantises its inputs with a scale from the checkpoint, which would clip made-up ones."""
    if copy_of(linear) and any(kind.is_class_of(kernel_of(linear)) for kind in symbols.WEIGHT_ONLY_NVFP4_KERNELS):
        return False
    return any(getattr(linear, name, None) is not None for name in ("input_scale", "input_global_scale"))


def release(*modules: Any) -> None:
    """Free our copies of weights that we will not read again. On a CPU, let vLLM pack those that we kept unpacked."""
    for module in modules:
        drop_copy(module)
    for module in modules if symbols.PLATFORM.get().is_cpu() else ():
        if vars(module).pop("_cpu_skip_gemm_dispatch", False) and hasattr(module, "weight") and is_float_linear(module):
            module.quant_method.process_weights_after_loading(module)


def weight_of(linear: Any) -> Tensor:
    """[outputs, inputs]. Raises Unsupported for a weight that vLLM has padded."""
    weight = linear.weight if linear.weight.stride(-1) == 1 else linear.weight.t()
    if weight.shape != (linear.output_size_per_partition, linear.input_size_per_partition):
        raise Unsupported("a linear layer's weight is padded")
    return weight


def scale_of(linear: Any) -> Tensor:
    """A layer that vLLM quantises as it loads has no scale until then."""
    return linear.weight_scale_inv if hasattr(linear, "weight_scale_inv") else linear.weight_scale


def projection_of(linear: Any, key: str) -> Projection:
    """Ask at each call, since offloading and reloading bring new tensors."""
    if copy := copy_of(linear):
        return copy.projection()
    weight, scale = weight_of(linear), None
    if key != "float":
        scale = scale_of(linear)
        if key in ("fp8", "int8") and scale.numel() == 1:
            scale = scale.reshape(1).expand(len(weight))
    return Projection._unchecked(key, weight, scale, linear.bias)
