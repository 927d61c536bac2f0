"""Offering our experts first when vLLM chooses a kernel for an int8 MoE layer."""

from collections.abc import Callable
from typing import Any

from tilestep.integrations.vllm.experts import LAYER_FIELDS, PARALLEL_FIELDS, QUANT_FIELDS, experts_class
from tilestep.integrations.vllm.seams import find, find_like, rebind, require_fields
from tilestep.integrations.vllm.settings import Settings

_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS = f"{_MOE}.experts.triton_moe:TritonExperts"
_KEYS = "vllm.model_executor.layers.quantization.utils.quant_utils"
_OVERRIDDEN = (
    "__init__",
    "is_supported_config",
    "_supports_current_device",
    "_supports_quant_scheme",
    "workspace_shapes",
    "apply",
)


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's classes, and return what puts ours ahead of them."""
    require_fields(_EXPERTS, ("expects_unquantized_inputs", "post_gemm2_hook"))
    require_fields(f"{_MOE}.config:FusedMoEConfig", LAYER_FIELDS)
    require_fields(f"{_MOE}.config:FusedMoEParallelConfig", PARALLEL_FIELDS)
    require_fields(f"{_MOE}.config:FusedMoEQuantConfig", QUANT_FIELDS)
    require_fields(f"{_MOE}.activation:ApplyMoEActivationConfig", ("clamp_limit", "alpha", "beta"))
    scheme = find(f"{_KEYS}:kInt8StaticChannelSym"), find(f"{_KEYS}:kInt8DynamicTokenSym")
    experts = experts_class(find(_EXPERTS), settings, find("vllm.platforms:current_platform").is_cpu(), scheme)
    for name in _OVERRIDDEN:
        find_like(f"{_EXPERTS}.{name}", getattr(experts, name))
    # The one back end whose weights vLLM leaves as they were loaded, and which it tries first on every platform.
    triton = find(f"{_MOE}.oracle.int8:Int8MoeBackend.TRITON")

    def backend_to_kernel_cls(backend: Any) -> list[type]:
        return [experts, *stock(backend)] if backend == triton else stock(backend)

    stock = find_like(f"{_MOE}.oracle.int8:backend_to_kernel_cls", backend_to_kernel_cls)
    return lambda: rebind(stock, backend_to_kernel_cls)
