"""The features with which a steady step would need the host after all."""

from typing import Any

from tilestep.integrations.vllm import reasons, symbols


def for_steps(runner: Any) -> str | None:
    if not isinstance(runner, symbols.MODEL_RUNNER.get()) or runner.sampler is None:
        return reasons.OTHER_RUNNER
    return _in_the_deployment(runner) or _in_the_model(runner) or _in_the_drafter(runner) or without_graphs(runner)


def _in_the_deployment(runner: Any) -> str | None:
    engine = runner.vllm_config
    if engine.lora_config is not None:
        return reasons.LORA
    if engine.parallel_config.world_size_across_dp > 1 or engine.parallel_config.use_ubatching:
        return "the engine has several ranks, or microbatches"
    if engine.kv_transfer_config is not None or engine.cache_config.kv_sharing_fast_prefill:
        return "the engine has a KV connector, or skips layers that share a cache"
    return "vLLM's caches are also kept on the host" if engine.attention_config.hisparse_config is not None else None


def _in_the_model(runner: Any) -> str | None:
    state = runner.model_state
    if not symbols.HYBRID_STATE.is_class_of(state):
        return f"the model's state is a {type(state).__name__}, and not that of a hybrid model"
    if state.recoverssm is not None:
        return "the host follows the model's states from step to step"
    if state.mm_prefix_ranges is not None or runner.model_config.rswa_window is not None:
        return "the model's attention has a mask for each request"
    return None


def _in_the_drafter(runner: Any) -> str | None:
    if (config := runner.vllm_config.speculative_config) is None:
        return None
    if not symbols.MTP_DRAFTER.is_class_of(drafter := runner.speculator) or not drafter.can_reuse_target_attn_metadata:
        return "the engine speculates by another method than MTP"
    if drafter.draft_logits is not None or config.enable_adaptive_verification:
        return "the drafts are drawn at random, or their number is chosen for each request"
    return None


def without_graphs(runner: Any) -> str | None:
    """Other builders, such as FlashInfer's, plan each step on the host from the requests' lengths."""
    config = runner.vllm_config.compilation_config
    if not symbols.PLATFORM.get().is_cuda() or not config.cudagraph_mode.has_full_cudagraphs():
        return "the engine has no full CUDA graphs on an NVIDIA GPU"
    cached = (layer for layer in config.static_forward_context.values() if hasattr(layer, "get_attn_backend"))
    builders = {layer.get_attn_backend().get_builder_cls().__name__ for layer in cached}
    if others := builders.difference(symbols.REPLAYABLE_BUILDERS):
        return f"{min(others)} may plan a step on the host"
    return None
