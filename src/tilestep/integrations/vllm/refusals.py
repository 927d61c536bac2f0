"""Why a MoE layer that vLLM is building must stay with vLLM, although we know its format."""

from typing import Any

import torch

from tilestep._runtime.target import BackendError, Target, kernel_target
from tilestep.formats.int4 import Int4
from tilestep.integrations.vllm import arithmetic, kernel_layout, symbols
from tilestep.integrations.vllm.dispatch import is_wanted
from tilestep.integrations.vllm.schemes import Scheme, Storage
from tilestep.integrations.vllm.settings import Settings, monokernel_refusal, on_request
from tilestep.moe.router.router import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, MAX_FEATURES

# The formats that we take from a working kernel of vLLM's without being asked. Add one once it is measured as faster.
SERVED_BY_DEFAULT = {"cpu": ("float", "int8"), "gpu": ("float", "int8", "fp8_block")}
# Our int4 is known to be faster only on Hopper, with many small experts as in Qwen3.5-35B and Qwen3-Next.
_FAST_INT4, _MANY_EXPERTS = (Int4(128), 2048, 512, torch.bfloat16), 256

# vLLM's names, and ours. Its kernels disagree on what a gated "relu2" is.
ACTIVATION_NAMES = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "swigluoai")},
    **{f"{name}_no_mul": name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}

# The models under `vllm.models` are written for one platform, and many reach into vLLM's MoE kernel or its layout of
# the weights, or tell it to leave its last step to theirs. These do not.
PLAIN_MODELS = ("deepseek_v32", "deepseek_v4.nvidia", "minicpm5_moe", "nemotron_h", "qwen3_5", "qwen4_exp.nvidia")
_FP8 = ("fp8", "fp8_block")


def refusal(layer: Any, method: Any, scheme: Scheme, settings: Settings, vllm_has_kernel: bool) -> str | None:
    """Why a `RoutedExperts`, for which vLLM has chosen `method`, stays with vLLM. None means that we serve it."""
    config, storage, engine = layer.moe_config, scheme.storage(method), symbols.CURRENT_CONFIG.get()()
    return (
        _wrong_activation(config, scheme)
        or _wrong_arithmetic(layer, config, scheme)
        or _wrong_model(layer, engine)
        or _wrong_deployment(layer, config, engine)
        or kernel_layout.refusal(engine)
        or _wrong_storage(storage)
        or _not_wanted(config, storage, settings)
        or arithmetic.against_vllm(method, scheme, storage.format, settings)
        or arithmetic.against_the_checkpoint(layer, engine, storage.format, settings)
        or _no_kernels(config, storage, settings)
        or _not_asked_for(config, storage, settings, vllm_has_kernel)
    )


def _wrong_activation(config: Any, scheme: Scheme) -> str | None:
    name, limit = config.activation.value, config.swiglu_limit
    if name not in ACTIVATION_NAMES:
        return f"the activation is {name}"
    if name == "swigluoai" and not scheme.interleaves:
        return "the activation is swigluoai, and in this format the order of the gate and up rows is not known"
    alpha, beta, fixed_limit = (1.702, 1, 7) if name == "swigluoai" else (1, 0, None)
    if config.swiglu_alpha not in (None, alpha) or config.swiglu_beta not in (None, beta):
        return "the activation has an alpha or a beta of its own"
    # Only with SiLU do all of vLLM's kernels apply the layer's own limit.
    if limit not in (None, fixed_limit) and not (name == "silu" and limit > 0):
        return f"the activation is {name} with a limit of {limit}"
    return None


def _wrong_arithmetic(layer: Any, config: Any, scheme: Scheme) -> str | None:
    if config.has_bias and not scheme.loads_biases:
        return "the experts have biases, which vLLM does not load in this format"
    if config.experts_per_token > MAX_TOP_K:
        return f"top-k is {config.experts_per_token}, above {MAX_TOP_K}"
    if layer.apply_router_weight_on_input and config.experts_per_token > 1:
        return "the weights of several routes apply to one input"
    widest = max(config.hidden_dim, config.intermediate_size_per_partition)
    if not 0 < config.num_local_experts <= MAX_EXPERTS or widest >= MAX_FEATURES:
        return "the layer is outside tilestep's size limits"
    return None


def _wrong_model(layer: Any, engine: Any) -> str | None:
    if not any(kind.is_class_of(layer) for kind in symbols.PLAIN_EXPERTS):
        return f"the model has its own kind of layer, {type(layer).__name__}"
    module = symbols.MODEL_CLASS.get()(engine.model_config)[0].__module__ if engine.model_config else ""
    if module.startswith("vllm.models.") and not any(module.startswith(f"vllm.models.{own}.") for own in PLAIN_MODELS):
        return "the model's own kernels may need vLLM's MoE kernel, or its layout of the weights"
    return monokernel_refusal(engine)


def _wrong_deployment(layer: Any, config: Any, engine: Any) -> str | None:
    parallel = config.moe_parallel_config
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the shared experts are stored among the routed ones"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if engine.parallel_config.enable_elastic_ep:
        return "elastic expert parallelism is enabled"
    if engine.parallel_config.enable_eplb and engine.parallel_config.eplb_config.use_async:
        return "EPLB is asynchronous, which has never run with our experts; --eplb-config.use_async=false serves them"
    if parallel.pcp_size > 1:
        return "prefill context parallelism is enabled"
    gathers = parallel.dp_size > 1 or parallel.is_sequence_parallel
    if parallel.use_passthrough_all2all or (gathers and parallel.all2all_backend != "allgather_reducescatter"):
        return f"the all-to-all back end is {parallel.all2all_backend}"
    return None


def _wrong_storage(storage: Storage) -> str | None:
    if storage.format.name in _FP8 and symbols.PLATFORM.get().is_fp8_fnuz():
        return "this card's FP8 is e4m3fnuz, and our experts are e4m3fn"
    return None


def _not_wanted(config: Any, storage: Storage, settings: Settings) -> str | None:
    """Where we would override the user's choice, break a promise of vLLM's, or be slower than it."""
    on_cpu, format = symbols.PLATFORM.get().is_cpu(), storage.format
    if config.moe_backend not in ("auto", "triton"):
        return f"--moe-backend is {config.moe_backend}"
    if symbols.BATCH_INVARIANT.get() and not format.batch_invariant:
        return f"VLLM_BATCH_INVARIANT is set, and our {format.name} experts round differently in other batch sizes"
    if symbols.STRICT_SCHEME.get() and format.name in ("fp8", "fp8_block", "nvfp4"):
        return f"VLLM_STRICT_QUANT_SCHEME is set, and our {format.name} experts treat their inputs in their own way"
    if format.name == "float" and settings.backend is None:
        if on_cpu:
            return "on a CPU, vLLM's float experts are faster than ours"
        if config.in_dtype == torch.float32:
            return "in fp32, vLLM's experts use the matrix units and ours do not"
    return None


def _no_kernels(config: Any, storage: Storage, settings: Settings) -> str | None:
    try:
        if target := _target_of(config, settings):
            storage.format.check_target(target)
    except BackendError as error:
        return str(error)
    return None


def _not_asked_for(config: Any, storage: Storage, settings: Settings, vllm_has_kernel: bool) -> str | None:
    """This comes last, so that its advice is given only where following it works."""
    name, on_cpu = storage.format.name, symbols.PLATFORM.get().is_cpu()
    by_default = name in SERVED_BY_DEFAULT["cpu" if on_cpu else "gpu"] or _is_fast_int4(config, storage, settings)
    if by_default or settings.backend is not None or not vllm_has_kernel or is_wanted(config, settings):
        return None
    return on_request(f"code for {name} experts", on_cpu)


def _is_fast_int4(config: Any, storage: Storage, settings: Settings) -> bool:
    layer = storage.format, config.hidden_dim, config.intermediate_size_per_partition, config.in_dtype
    target = _target_of(config, settings)
    return layer == _FAST_INT4 and config.num_local_experts >= _MANY_EXPERTS and bool(target and target.has_wgmma)


def _target_of(config: Any, settings: Settings) -> Target | None:
    return kernel_target(settings.backend, torch.empty(0, device=config.device).device)
