"""The features of vLLM Ascend that our experts cannot follow. Each function names the first that it finds."""

from typing import Any

from tilestep.integrations.vllm_ascend import symbols

# This lists what is known to read an ordinary checkpoint, so that a new loader is left to the engine.
_CHECKPOINT_LOADERS = ("auto", "dummy", "hf", "pt", "runai_streamer", "safetensors")


def for_experts(layer: Any) -> str | None:
    engine = symbols.CURRENT_CONFIG.get()()
    return _in_the_model(layer) or _in_the_deployment(layer, engine) or _needs_the_engines_layout(layer, engine)


def _in_the_model(layer: Any) -> str | None:
    config = layer.moe_config
    if type(layer) is not symbols.ROUTED_EXPERTS.get():
        return f"the model has its own kind of layer, {type(layer).__name__}"
    if config.activation.value != "silu":
        return f"the activation is {config.activation.value}"
    if config.swiglu_limit:  # Only some of the engine's kernels apply it, and the self-check might not reach it.
        return "the activation has a limit"
    if config.has_bias:
        return "the experts have biases"
    return "a route's weight applies to its input" if layer.apply_router_weight_on_input else None


def _in_the_deployment(layer: Any, engine: Any) -> str | None:
    config = layer.moe_config
    if config.ep_size > 1 or engine.parallel_config.enable_eplb:
        return "expert parallelism is enabled, and its exchanges run the engine's own experts"
    if config.is_sequence_parallel or config.pcp_size > 1:
        return "under sequence or prefill context parallelism, the engine quantises the tokens before it gathers them"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if layer.mix_placement:
        return "the shared experts are stored among the routed ones"
    if symbols.ASCEND_CONFIG.get()().multistream_overlap_shared_expert:
        return "multistream_overlap_shared_expert is set, and waits for events between the engine's own kernels"
    return None


def _needs_the_engines_layout(layer: Any, engine: Any) -> str | None:
    """The engine transposes the experts and tiles them (NZ), and we keep them as the checkpoint has them."""
    draft, offload = engine.speculative_config and engine.speculative_config.draft_load_config, engine.offload_config
    for config in filter(None, (engine.load_config, draft)):
        if config.load_format not in _CHECKPOINT_LOADERS:
            return f"--load-format is {config.load_format}, whose weights may be laid out for the engine's kernels"
    if engine.weight_transfer_config is not None:
        return "weights are updated by a transfer, which may send them laid out for the engine's kernels"
    wrapped = type(layer.quant_method) is not symbols.MOE_METHOD.get()  # Offloading the experts does that.
    if wrapped or offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    return "xlite reads the experts itself" if symbols.ASCEND_CONFIG.get()().xlite_graph_config.enabled else None
