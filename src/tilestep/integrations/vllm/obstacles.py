"""The features of vLLM and of its models that our adapters cannot follow. Each function names the first that it finds.

Whatever holds in any engine, such as our limits and where we are faster, is in `common/policy.py`.
"""

from typing import Any

import torch

from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.models import PLAIN_MODELS
from tilestep.integrations.vllm.moe import kernel_layout
from tilestep.integrations.vllm.moe.schemes import ACTIVATION_NAMES, Scheme


def for_experts(layer: Any, scheme: Scheme, engine: Any) -> str | None:
    config = layer.moe_config
    return (
        _in_the_arithmetic(layer, config, scheme)
        or _in_the_model(layer, engine)
        or _in_the_deployment(layer, config, engine)
        or kernel_layout.obstacle(engine)
    )


def _in_the_arithmetic(layer: Any, config: Any, scheme: Scheme) -> str | None:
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
    if config.has_bias and not scheme.loads_biases:
        return "the experts have biases, which vLLM does not load in this format"
    if layer.apply_router_weight_on_input and config.experts_per_token > 1:
        return "the weights of several routes apply to one input"
    return None


def _in_the_model(layer: Any, engine: Any) -> str | None:
    if not any(kind.is_class_of(layer) for kind in symbols.PLAIN_EXPERTS):
        return f"the model has its own kind of layer, {type(layer).__name__}"
    module = symbols.MODEL_CLASS.get()(engine.model_config)[0].__module__ if engine.model_config else ""
    if module.startswith("vllm.models.") and not any(module.startswith(f"vllm.models.{own}.") for own in PLAIN_MODELS):
        return reasons.OWN_KERNELS
    return _monokernel(engine)


def _in_the_deployment(layer: Any, config: Any, engine: Any) -> str | None:
    parallel = config.moe_parallel_config
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the shared experts are stored among the routed ones"
    sends = parallel.use_passthrough_all2all or parallel.dp_size > 1 or parallel.is_sequence_parallel
    ranks = engine.parallel_config
    return reasons.for_deployed_experts(
        lora=config.is_lora_enabled, elastic=ranks.enable_elastic_ep,
        async_eplb=ranks.enable_eplb and ranks.eplb_config.use_async, pcp_size=parallel.pcp_size,
        all2all_backend=parallel.all2all_backend if sends else None, moe_backend=config.moe_backend,
    )  # fmt: skip


def for_block(runner: Any) -> str | None:
    config = runner.moe_config
    if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
        return "the routed experts work on a projection of the hidden state"
    if runner.routed_experts.apply_router_weight_on_input:
        return "a route's weight applies to its input"
    if runner.gate.weight.shape != (config.num_experts, config.hidden_dim):
        return "the experts are padded, or are not the router's"
    if runner.shared_experts is not None:
        if config.activation.value != "silu" or config.swiglu_limit is not None:
            return "the shared expert has another activation than the routed ones"
        guarded = runner.routed_scale_mode is symbols.FP16_GUARD.get() and runner.routed_scaling_factor != 1
        if guarded and config.in_dtype == torch.float16:
            return reasons.FP16_SHARED_EXPERT
    return reasons.TOKENS_EXCHANGED if config.dp_size > 1 or config.is_sequence_parallel else None


def for_moved_shared(engine: Any) -> str | None:
    """Name what would keep every block of this engine from us, before any is built."""
    ranks = engine.parallel_config
    deployment = reasons.for_deployed_experts(
        lora=engine.lora_config is not None, elastic=ranks.enable_elastic_ep, async_eplb=False, pcp_size=1,
        all2all_backend=None, moe_backend=engine.kernel_config.moe_backend,
    )  # fmt: skip
    return deployment or _monokernel(engine) or kernel_layout.obstacle(engine)


def for_exchange(layer: Any, engine: Any) -> str | None:
    config, placement = layer.moe_config, layer.expert_map_manager.placement_strategy
    if config.num_experts % config.moe_parallel_config.ep_size or placement != "linear":
        return "the ranks do not hold equal runs of consecutive experts"
    if engine.parallel_config.use_ubatching:
        return "microbatches would share one window"
    if symbols.PLATFORM.get().is_cpu() and engine.compilation_config.mode:
        return "on a CPU, torch.compile would trace the exchange; pass --enforce-eager"
    return None


def for_mixer(layer: Any, engine: Any) -> str | None:
    if layer.model_config.dtype != torch.bfloat16 or layer.norm.weight.dtype == torch.float16:
        return reasons.NOT_BF16
    if layer.activation not in ("silu", "swish") or layer.beta_scale not in (1, 2):
        return "its conv's activation is not SiLU, or its beta has a scale of its own"
    if layer.norm.bias is not None or layer.norm.group_size is not None or not layer.norm.norm_before_gate:
        return "its norm has a bias or groups, or comes after the gate"
    key, value = layer.head_k_dim, layer.head_v_dim
    if torch.version.hip and layer.num_spec and (key & (key - 1) or value & (value - 1) or value < 64):
        return "on ROCm with speculation, vLLM would then warm up a kernel that does not take these heads"
    return _monokernel(engine)


def for_draft_head(drafter: Any, head: Any, engine: Any) -> str | None:
    speculation, processor = engine.speculative_config, getattr(drafter, "logits_processor", None)
    if speculation.method != "mtp" or type(processor) is not symbols.LOGITS_PROCESSOR.get():
        return reasons.OTHER_DRAFTER
    if speculation.draft_sample_method != "greedy":
        return reasons.SAMPLED_DRAFTS
    if type(head) is not symbols.LM_HEAD.get() or not isinstance(head.quant_method, symbols.PLAIN_HEAD.get()):
        return reasons.OTHER_HEAD
    if head.tp_size > 1:
        return reasons.SPLIT_HEAD
    if not head.weight.numel() or drafter.logits_processor.head_dtype not in (None, head.weight.dtype):
        return "vLLM has packed the head, or computes it in another dtype"
    return None


def for_decoder(layer: Any, engine: Any, compiled: bool) -> str | None:
    if engine.lora_config is not None:
        return reasons.LORA
    if "forward" in vars(layer):
        return "its weights are offloaded"
    is_sharded = engine.parallel_config.tensor_parallel_size > 1
    if compiled and is_sharded and engine.compilation_config.pass_config.fuse_allreduce_rms:
        return reasons.FUSED_ALL_REDUCE
    return _monokernel(engine)


def for_copy(engine: Any) -> str | None:
    """Our copy of a linear layer is right only if every change to its weights passes through a checkpoint's layout."""
    if engine.model_config and engine.model_config.enable_sleep_mode:
        return reasons.SLEEP_MODE
    if engine.offload_config.uva.cpu_offload_gb or engine.offload_config.prefetch.offload_group_size:
        return reasons.OFFLOADED
    return kernel_layout.obstacle(engine)


def _monokernel(engine: Any) -> str | None:
    """With that flag, a model may build a decode step of its own from its layers' weights and kernels."""
    return reasons.MONOKERNEL if engine.kernel_config.monokernel else None
