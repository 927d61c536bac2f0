"""vLLM's settings, card and layers, in the terms of the policy."""

from typing import Any

import torch

from tilestep._runtime.target import kernel_target
from tilestep.formats.base import WeightFormat
from tilestep.integrations.common.layers import (
    BlockLayer,
    CopiedLayer,
    DecoderLayer,
    DraftHeadLayer,
    ExchangeLayer,
    ExpertsLayer,
    MixerLayer,
    MovedSharedLayer,
)
from tilestep.integrations.common.policy import Card, Policy
from tilestep.integrations.vllm import obstacles, symbols
from tilestep.integrations.vllm.models import Family
from tilestep.integrations.vllm.moe.schemes import ACTIVATION_NAMES, Scheme
from tilestep.integrations.vllm.settings import Settings
from tilestep.recurrent.gated_delta.heads import Heads

_WEIGHT_ONLY_FP8_KERNELS = ("CPU", "HUMMING", "MARLIN")
# vLLM renames a checkpoint's modules, so a rule may know a module under any of these roots.
_ROOTS = ("model.language_model.", "language_model.model.", "model.")


def policy(part: str, settings: Settings, device: Any = None) -> Policy:
    """The policy for one part's layers. Asking about `device` starts it, so only a worker may pass one.

    Raises Unsupported if our kernels cannot run on that device at all.
    """
    card = Card(platform())
    if device is not None:
        target = kernel_target(settings.backend, torch.empty(0, device=device).device)
        card = Card(card.platform, target, symbols.PLATFORM.get().is_fp8_fnuz())
    batch_invariant, strict_scheme = (
        flag.name if part in flag.parts and flag.get() else None
        for flag in (symbols.BATCH_INVARIANT, symbols.STRICT_SCHEME)
    )
    return Policy(
        engine="vLLM", card=card, backend=settings.backend, force=settings.backend is not None,
        force_w8a8=settings.force_w8a8, batch_invariant=batch_invariant, strict_scheme=strict_scheme,
        calibrate=settings.calibrate,
    )  # fmt: skip


def platform() -> str:
    current = symbols.PLATFORM.get()
    return "cpu" if current.is_cpu() else "cuda" if current.is_cuda() else "rocm"


def experts(layer: Any, method: Any, scheme: Scheme, settings: Settings, vllm_has_kernel: bool) -> ExpertsLayer:
    """A `RoutedExperts`, for which vLLM has chosen `method`. Raises Unsupported for a format that we lack."""
    config, format, engine = layer.moe_config, scheme.storage(method).format, symbols.CURRENT_CONFIG.get()()
    if format.name in ("fp8", "fp8_block"):
        weight_only = method.fp8_backend.name in _WEIGHT_ONLY_FP8_KERNELS
    else:  # On a CPU, vLLM's own int8 experts quantise the activations of a weight-only layer too.
        weight_only = scheme.weight_only and platform() != "cpu"
    parallel = config.moe_parallel_config
    return ExpertsLayer(
        obstacle=obstacles.for_experts(layer, scheme, engine),
        format=format,
        dtype=config.in_dtype,
        hidden_size=config.hidden_dim,
        intermediate_size=config.intermediate_size_per_partition,
        num_experts=config.num_experts,
        num_local_experts=config.num_local_experts,
        top_k=config.experts_per_token,
        max_tokens=config.max_num_tokens * config.dp_size,
        activation=ACTIVATION_NAMES.get(config.activation.value, config.activation.value),
        swiglu_limit=config.swiglu_limit,
        weight_only=weight_only,
        engine_has_kernel=vllm_has_kernel,
        exchanges_tokens=bool(settings.fused_mode and parallel.use_ep and parallel.dp_size > 1),
        quantization_config=_quantization_config(engine.model_config),
        prefixes=names_in_a_checkpoint(layer.layer_name),
    )


def _quantization_config(model: Any) -> Any:
    configs = (model.hf_config, model.hf_text_config) if model else ()
    return next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)


def names_in_a_checkpoint(name: str) -> tuple[str, ...]:
    root = next((root for root in _ROOTS if name.startswith(root)), None)
    return (name,) if root is None else tuple(other + name.removeprefix(root) for other in _ROOTS)


def block(runner: Any, shared_format: WeightFormat | None) -> BlockLayer:
    """A `MoERunner` whose routed experts we serve."""
    return BlockLayer(obstacle=obstacles.for_block(runner), shared_format=shared_format)


def moved_shared(engine: Any) -> MovedSharedLayer:
    """A shared expert of the model that is being built."""
    method = (_quantization_config(engine.model_config) or {}).get("quant_method")
    return MovedSharedLayer(obstacle=obstacles.for_moved_shared(engine), quant_method=method)


def exchange(layer: Any) -> ExchangeLayer:
    """The all-to-all of a `RoutedExperts` that we serve."""
    engine = symbols.CURRENT_CONFIG.get()()
    largest = engine.compilation_config.max_cudagraph_capture_size or 0
    return ExchangeLayer(obstacle=obstacles.for_exchange(layer, engine), graph_tokens=largest)


def mixer(layer: Any) -> MixerLayer:
    """A `QwenGatedDeltaNetAttention`."""
    heads = Heads(
        num_k_heads=layer.num_k_heads // layer.tp_size, num_v_heads=layer.num_v_heads // layer.tp_size,
        head_k_dim=layer.head_k_dim, head_v_dim=layer.head_v_dim, eps=layer.norm.eps, gate=layer.norm.activation,
        interleaved=bool(layer.gqa_interleaved_layout), allow_negative_eigenvalues=layer.beta_scale == 2,
    )  # fmt: skip
    obstacle = obstacles.for_mixer(layer, symbols.CURRENT_CONFIG.get()())
    return MixerLayer(
        obstacle=obstacle, heads=heads, conv_width=layer.conv_kernel_size, has_ring=layer.use_replayssm,
        shares_steps=platform() != "cpu",  # vLLM's CPU code stores a state transposed.
    )  # fmt: skip


def draft_head(drafter: Any, head: Any, quantization: str | None) -> DraftHeadLayer:
    """A drafter's use of the target model's head, which is None on a rank that has none."""
    obstacle = obstacles.for_draft_head(drafter, head, symbols.CURRENT_CONFIG.get()())
    hidden_size = 0 if obstacle else head.weight.shape[1]
    return DraftHeadLayer(obstacle=obstacle, hidden_size=hidden_size, has_4_bit_copy=quantization == "nvfp4")


def decoder(layer: Any, family: Family, engine: Any, compiled: bool) -> DecoderLayer:
    """A decoder layer of this family."""
    return DecoderLayer(
        obstacle=obstacles.for_decoder(layer, engine, compiled) or family.obstacle(layer),
        has_experts=family.has_experts(layer),
        tensor_parallel_size=engine.parallel_config.tensor_parallel_size,
        is_compiled=compiled,
    )


def copy() -> CopiedLayer:
    """A 4-bit linear layer of the model that is being built."""
    return CopiedLayer(obstacle=obstacles.for_copy(symbols.CURRENT_CONFIG.get()()))
