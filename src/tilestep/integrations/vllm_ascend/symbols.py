"""Every name of vLLM Ascend's, and of vLLM's, that this adapter touches. A worker checks them before it loads a model.

No other process may import them: `fla_npu` starts the device when it is imported.
"""

from tilestep.integrations.common.symbols import SymbolTable

SUPPORTED = "0.35.0rc1"
TABLE = SymbolTable(dict)  # There is one release, so no name has several spellings.
_declare = TABLE.declare

_EVERY = "conv slots moe"
_MOE = "vllm_ascend.ops.fused_moe"

# The worker.

VERSION = _declare("vllm_ascend._version:__version__", _EVERY)
CHIP = _declare("vllm_ascend.device.device_config:get_ascend_device_type", _EVERY, "()")
BATCH_INVARIANT = _declare("vllm.envs:VLLM_BATCH_INVARIANT", _EVERY)
WORKER = _declare(
    "vllm_ascend.worker.worker:NPUWorker",
    _EVERY,
    fields="model_runner rank vllm_config",
    methods={"initialize_from_config": "(self, kv_cache_config)", "reload_weights": "(self, *args, **kwargs)"},
)
_declare("vllm.config:VllmConfig", _EVERY, fields="compilation_config")
_declare("vllm.config:CompilationConfig", _EVERY, fields="static_forward_context")

# Slots.

CACHED_LAYER = _declare("vllm.model_executor.layers.attention_layer_base:AttentionLayerBase", "slots")
_declare("vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor", "slots", fields="gpu")
_declare("vllm_ascend.worker.v2.model_runner:NPUModelRunner", "slots", fields="block_tables")
BLOCK_TABLES = _declare(
    "vllm_ascend.worker.v2.block_table:AscendBlockTables",
    "slots",
    fields="slot_mappings",
    methods={
        # A new argument here would be a new rule for slots, such as a kernel block size.
        "__init__": "(self, block_sizes, max_num_reqs, max_num_batched_tokens, max_num_blocks_per_group, device, "
        "cp_size=1, cp_rank=0, cp_interleave=1, slot_mapping_enabled=None, dcp_sharded=None, "
        "sliding_window_reach=None)",
        "compute_slot_mappings": "(self, idx_mapping, query_start_loc, positions, num_tokens_padded, out=None)",
    },
)
# vLLM Ascend's patch hides the constructor that sets these, so `slots.py` looks for them in the finished tables.
BLOCK_TABLE_FIELDS = (
    "block_sizes", "block_tables", "cp_interleave", "cp_rank", "cp_size", "dcp_sharded", "slot_mapping_enabled",
)  # fmt: skip

# The conv. Its two functions are `fla_npu`'s, whose signatures depend on the build, so `conv.py` checks each call.

CONV_CALLER = _declare("vllm_ascend.attention.gdn", "conv")
CONV_PREFILL = _declare("vllm_ascend.attention.gdn:causal_conv1d_fn", "conv")
CONV_UPDATE = _declare("vllm_ascend.attention.gdn:causal_conv1d_update", "conv")
CONV_WEIGHT = _declare("vllm_ascend.attention.gdn:_get_packed_conv_weights", "conv", "(layer)")
CONV_LAYER = _declare(
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
    "conv",
    fields="activation conv1d head_k_dim head_v_dim kv_cache num_spec",
)

# The experts.

W8A8_SCHEME = _declare(
    "vllm_ascend.quantization.methods.w8a8.w8a8_dynamic:AscendW8A8DynamicFusedMoEMethod",
    "moe",
    methods={
        "apply": "(self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)",
        "process_weights_after_loading": "(self, layer)",
    },
)
MOE_METHOD = _declare("vllm_ascend.quantization.method_adapters:AscendFusedMoEMethod", "moe")
MOE_RUNNER = _declare(f"{_MOE}.fused_moe:AscendMoERunner", "moe", fields="routed_experts")
ROUTED_EXPERTS = _declare(
    f"{_MOE}.routed_experts:AscendRoutedExperts",
    "moe",
    fields="apply_router_weight_on_input mix_placement moe_config quant_method",
)
MOE_RESULT = _declare(f"{_MOE}.moe_comm_method:FusedExpertsResult", "moe", fields="routed_out")
COMM_METHOD = _declare(f"{_MOE}.moe_comm_method:get_moe_comm_method", "moe", "(moe_comm_type, moe_config=None)")
ALLGATHER = _declare("vllm_ascend.ascend_forward_context:MoECommType.ALLGATHER", "moe")
FORWARD_CONTEXT = _declare("vllm.forward_context:ForwardContext", "moe", fields="additional_kwargs")
OVERRIDE_CONTEXT = _declare("vllm.forward_context:override_forward_context", "moe", "(forward_context)")
_declare(
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig",
    "moe",
    fields="activation dp_size ep_size experts_per_token has_bias in_dtype is_lora_enabled is_sequence_parallel "
    "max_num_tokens num_experts pcp_size swiglu_limit",
)
ASCEND_CONFIG = _declare("vllm_ascend.ascend_config:get_ascend_config", "moe", "()")
_declare("vllm_ascend.ascend_config:AscendConfig", "moe", fields="multistream_overlap_shared_expert xlite_graph_config")
_declare("vllm_ascend.ascend_config:XliteGraphConfig", "moe", fields="enabled")
CURRENT_CONFIG = _declare("vllm.config:get_current_vllm_config", "moe", "()")
_declare(
    "vllm.config:VllmConfig",
    "moe",
    fields="load_config offload_config parallel_config speculative_config weight_transfer_config",
)
_declare("vllm.config:LoadConfig", "moe", fields="load_format")
_declare("vllm.config:SpeculativeConfig", "moe", fields="draft_load_config")
_declare("vllm.config:ParallelConfig", "moe", fields="enable_eplb")
_declare("vllm.config:OffloadConfig", "moe", fields="prefetch uva")
_declare("vllm.config:PrefetchOffloadConfig", "moe", fields="offload_group_size")
_declare("vllm.config:UVAOffloadConfig", "moe", fields="cpu_offload_gb")
