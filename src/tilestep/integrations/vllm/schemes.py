"""Which of vLLM's MoE methods hold weights in one of our formats, and which of their layers we serve."""

from typing import Any, NamedTuple

import torch

from tilestep._runtime.target import BackendError, kernel_target
from tilestep.formats import FORMATS
from tilestep.integrations.common.seams import find
from tilestep.integrations.vllm.settings import Settings
from tilestep.moe.arguments import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, MAX_FEATURES

_LAYERS = "vllm.model_executor.layers"
_COMPRESSED = f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"


class Scheme(NamedTuple):
    """vLLM's method still creates and loads the weights. We then use them where they lie."""

    format: str
    tensors: tuple[str, ...]  # The layer's attributes, in the order of `bank_names`.
    # The step of the method that would repack the weights for vLLM's kernel, and that we skip.
    repack: str = "process_weights_after_loading"
    weight_only: bool = False  # vLLM's GPU kernel would not quantise the activations, and ours does.


SCHEMES = {
    f"{_LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod": Scheme(
        "float", ("w13_weight", "w2_weight")
    ),
    f"{_COMPRESSED}_w8a8_int8:CompressedTensorsW8A8Int8MoEMethod": Scheme(
        "int8", ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale")
    ),
    f"{_LAYERS}.quantization.online.int8:Int8OnlineMoEMethod": Scheme(
        "int8", ("w13_weight", "w2_weight", "w13_scale", "w2_scale"), "_setup_kernel", weight_only=True
    ),
}

# What `refusal` reads of vLLM's descriptions of a layer.
CONFIG_FIELDS = (
    "activation", "device", "experts_per_token", "has_bias", "has_hash_routing", "hidden_dim",
    "in_dtype", "intermediate_size_per_partition", "is_lora_enabled", "max_num_tokens", "moe_backend",
    "moe_parallel_config", "num_local_experts", "swiglu_alpha", "swiglu_beta", "swiglu_limit",
)  # fmt: skip
PARALLEL_FIELDS = ("all2all_backend", "dp_size", "is_sequence_parallel", "pcp_size", "use_passthrough_all2all")
# Other subclasses belong to models that reach into vLLM's kernel.
_PLAIN_LAYERS = ("RoutedExperts", "TransformersRoutedExperts")
_NEED_VLLMS_KERNEL = ("flint",)


def refusal(layer: Any, scheme: Scheme, settings: Settings) -> str | None:
    """Why a `RoutedExperts` that is being built stays with vLLM, or None if we serve it."""
    config = layer.moe_config
    return (
        _wrong_arithmetic(layer, config)
        or _wrong_deployment(layer, config)
        or _not_wanted(config, scheme, settings)
        or _no_kernels(config, settings)
    )


def _wrong_arithmetic(layer: Any, config: Any) -> str | None:
    if config.activation.value != "silu":
        return f"the activation is {config.activation.value}, not silu"
    if config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "the activation has an alpha or a beta"
    if config.swiglu_limit is not None and not config.swiglu_limit > 0:
        return f"the SwiGLU limit is {config.swiglu_limit}"
    if config.has_bias:
        return "the experts have biases"
    if config.experts_per_token > MAX_TOP_K:
        return f"top-k is {config.experts_per_token}, above {MAX_TOP_K}"
    if layer.apply_router_weight_on_input and config.experts_per_token > 1:
        return "the weights of several routes apply to one input"
    widest = max(config.hidden_dim, config.intermediate_size_per_partition)
    if not 0 < config.num_local_experts <= MAX_EXPERTS or widest >= MAX_FEATURES:
        return "the layer is outside tilestep's size limits"
    return None


def _wrong_deployment(layer: Any, config: Any) -> str | None:
    parallel, engine = config.moe_parallel_config, find("vllm.config:get_current_vllm_config")()
    if type(layer).__name__ not in _PLAIN_LAYERS:
        return f"the model has its own kind of layer, {type(layer).__name__}"
    if engine.model_config and engine.model_config.hf_text_config.model_type in _NEED_VLLMS_KERNEL:
        return "the model's own kernels need vLLM's layout of the weights"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the shared experts are stored among the routed ones"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if engine.parallel_config.enable_elastic_ep:
        return "elastic expert parallelism is enabled"
    if parallel.pcp_size > 1:
        return "prefill context parallelism is enabled"
    # For a method with no modular kernel, vLLM's runner gathers every rank's tokens, but not their ids.
    gathers = parallel.dp_size > 1 or parallel.is_sequence_parallel
    if parallel.use_passthrough_all2all or (gathers and parallel.all2all_backend != "allgather_reducescatter"):
        return f"the all-to-all back end is {parallel.all2all_backend}"
    if gathers and config.has_hash_routing:
        return "the router reads the token ids of other ranks"
    return None


def _not_wanted(config: Any, scheme: Scheme, settings: Settings) -> str | None:
    """Where we would override the user's choice, break a promise of vLLM's, or be slower than it."""
    on_cpu = find("vllm.platforms:current_platform").is_cpu()
    if config.moe_backend not in ("auto", "triton"):
        return f"--moe-backend is {config.moe_backend}"
    if find("vllm.envs:VLLM_BATCH_INVARIANT") and not FORMATS[scheme.format].batch_invariant:
        return f"VLLM_BATCH_INVARIANT is set, and our {scheme.format} experts round differently in other batch sizes"
    # On a CPU, vLLM's own experts quantise the activations of a weight-only layer too.
    if scheme.weight_only and not on_cpu and not settings.force_w8a8:
        return "the layer is W8A16; TILESTEP_VLLM_FORCE_W8A8=1 would run it as W8A8"
    if scheme.format == "float" and settings.backend is None:
        if on_cpu:
            return "on a CPU, vLLM's float experts are faster than ours"
        if config.in_dtype == torch.float32:
            return "in fp32, vLLM's experts use the matrix units and ours do not"
    return None


def _no_kernels(config: Any, settings: Settings) -> str | None:
    try:
        kernel_target(settings.backend, torch.empty(0, device=config.device).device)
    except BackendError as error:
        return str(error)
    return None
