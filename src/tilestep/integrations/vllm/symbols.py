"""Every name of vLLM's that the plugin touches, with the parts that need it. They are checked when a server starts.

A `$word` differs between releases, and `releases.py` spells it. A test holds the adapters to this list.
"""

from tilestep.integrations.common.symbols import Symbol, SymbolTable
from tilestep.integrations.vllm.releases import spellings

TABLE = SymbolTable(spellings)
_declare = TABLE.declare

_EVERY = "conv slots moe gdn layer draft quant router rope attention head step"
QWEN4 = "qwen4"  # This is no part. Its names are checked only in a worker that builds that model.
_QWEN4 = "vllm.models.qwen4_exp.nvidia"
_LAYERS = "vllm.model_executor.layers"
_MODELS = "vllm.model_executor.models"
_MOE = f"{_LAYERS}.fused_moe"
_QUANTIZATION = f"{_LAYERS}.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_KERNELS = "vllm.model_executor.kernels.linear"

# The process and its worker.

PLATFORM = _declare("vllm.platforms:current_platform", _EVERY, fields="device_type is_cpu is_cuda is_cuda_alike")
VARIABLES = _declare("vllm.envs:environment_variables", _EVERY)
BATCH_INVARIANT = _declare("vllm.envs:VLLM_BATCH_INVARIANT", "conv moe gdn layer rope attention head")
STRICT_SCHEME = _declare("vllm.envs:VLLM_STRICT_QUANT_SCHEME", "moe layer")
WORKER_BASE = _declare("vllm.v1.worker.worker_base:WorkerBase", _EVERY, fields="device rank vllm_config")
WORKER_WRAPPER = _declare("vllm.v1.worker.worker_base:WorkerWrapperBase", _EVERY, methods={"init_device": "(self)"})
WORKER = _declare(
    "vllm.v1.worker.gpu_worker:Worker", _EVERY, methods={"load_model": "(self, *, load_dummy_weights=False)"}, late=True
)
CACHED_LAYER = _declare(f"{_LAYERS}.attention_layer_base:AttentionLayerBase", "slots")
MAMBA_LAYER = _declare(f"{_LAYERS}.mamba.abstract:MambaBase", "conv")
# No part needs this one. Without it, `VLLM_USE_RUST_FRONTEND=auto` picks Python.
NEUTRAL_PLUGINS = _declare("vllm.entrypoints.launchers.frontend_selection:$neutral_plugins", "")

# The engine's configuration.

CURRENT_CONFIG = _declare("vllm.config:get_current_vllm_config", "conv moe gdn layer draft", "()")
_declare("vllm.config:VllmConfig", _EVERY, fields="compilation_config")
_declare("vllm.config:CompilationConfig", _EVERY, fields="static_forward_context")
_declare("vllm.config:VllmConfig", "moe gdn layer", fields="kernel_config")
_declare("vllm.config:KernelConfig", "moe gdn layer", fields="monokernel")
_declare(
    "vllm.config:VllmConfig",
    "moe layer",
    fields="cache_config load_config model_config offload_config speculative_config weight_transfer_config "
    "$model_share_config",
)
_declare("vllm.config:ModelConfig", "moe", fields="hf_config hf_text_config")
_declare("vllm.config:LoadConfig", "moe layer", fields="load_format")
_declare("vllm.config:SpeculativeConfig", "moe layer", fields="draft_load_config")
_declare("vllm.config:WeightTransferConfig", "moe layer", fields="backend")
_declare("vllm.config:ModelConfig", "moe layer", fields="dtype enable_sleep_mode max_model_len")
_declare("vllm.config:CacheConfig", "moe layer", fields="kv_cache_memory_bytes resolved_gpu_memory_utilization")
_declare("vllm.config.offload:OffloadConfig", "moe layer", fields="prefetch uva")
_declare("vllm.config.offload:UVAOffloadConfig", "moe layer", fields="cpu_offload_gb")
_declare("vllm.config.offload:PrefetchOffloadConfig", "moe layer", fields="offload_group_size")
_declare("vllm.config:ParallelConfig", "moe", fields="enable_eplb eplb_config")
_declare("vllm.config:EPLBConfig", "moe", fields="use_async")
_declare("vllm.config:VllmConfig", "gdn", fields="cache_config")
_declare("vllm.config:CacheConfig", "gdn", fields="enable_prefix_caching")
_declare("vllm.config:ModelConfig", "gdn", fields="dtype")
_declare("vllm.config:VllmConfig", "moe layer", fields="lora_config")
_declare("vllm.config:KernelConfig", "moe", fields="moe_backend")
_declare("vllm.config:VllmConfig", "moe", fields="device_config")
_declare("vllm.config:ParallelConfig", "layer", fields="tensor_parallel_size")
_declare("vllm.config:CompilationConfig", "layer", fields="pass_config")
_declare("vllm.config:PassConfig", "layer", fields="fuse_allreduce_rms")

# Custom ops, and the context of a step.

FORWARD_CONTEXT = _declare("vllm.forward_context:get_forward_context", "moe gdn layer rope", "()")
_declare("vllm.forward_context:ForwardContext", "gdn", fields="attn_metadata")
_declare("vllm.forward_context:ForwardContext", "layer", fields="no_compile_layers")
REGISTER_OP = _declare("vllm.utils.torch_utils:direct_register_custom_op", "moe layer")
LAYER_NAME_TYPE = _declare("vllm.utils.torch_utils:LayerNameType", "layer")
ENCODE_LAYER_NAME = _declare("vllm.utils.torch_utils:_encode_layer_name", "layer", "(layer_name)")
RESOLVE_LAYER_NAME = _declare("vllm.utils.torch_utils:_resolve_layer_name", "layer", "(layer_name)")

# Proving layers beside vLLM's own.

_PROVED = "conv moe gdn layer"
SET_CONFIG = _declare("vllm.config:set_current_vllm_config", _PROVED)
CONTEXT_CLASS = _declare("vllm.forward_context:ForwardContext", _PROVED, fields="is_padding")
OVERRIDE_CONTEXT = _declare("vllm.forward_context:override_forward_context", _PROVED, "(forward_context)")
WORKSPACE_MANAGER = _declare("vllm.v1.worker.workspace:_manager", _PROVED)
_declare("vllm.v1.worker.workspace:WorkspaceManager", _PROVED, fields="_num_lanes _num_ubatches")
WORLD_GROUP = _declare("vllm.distributed:get_world_group", _PROVED, "()")
TP_GROUP = _declare("vllm.distributed:get_tp_group", _PROVED, "()")
_declare("vllm.distributed:GroupCoordinator", _PROVED, fields="cpu_group world_size")
_declare("vllm.config:VllmConfig", f"{_PROVED} router", fields="parallel_config scheduler_config")
_declare("vllm.config:ParallelConfig", _PROVED, fields="enable_elastic_ep")
_declare("vllm.config:SchedulerConfig", f"{_PROVED} router", fields="max_num_batched_tokens max_num_seqs")
_declare("vllm.platforms:current_platform", _PROVED, fields="is_fp8_fnuz")
CACHE_ROOT = _declare("vllm.envs:VLLM_CACHE_ROOT", _PROVED)
_declare("vllm.config:CompilationConfig", _PROVED, fields="cudagraph_capture_sizes cudagraph_mode")
PLAN_CONV = _declare("vllm.v1.attention.backends.utils:compute_causal_conv1d_metadata", "conv gdn", only="gpu")

# The conv.

_CONV = f"{_LAYERS}.mamba.ops.causal_conv1d"
_CPU_CONV = f"{_LAYERS}.mamba.ops.cpu.causal_conv1d"
_PREFILL = (
    "(x, weight, bias, conv_states, query_start_loc, cache_indices=None, has_initial_state=None, activation='silu', "
    "pad_slot_id=-1"
)
_UPDATE = "(x, conv_state, weight, bias=None, activation=None, conv_state_indices=None"
_CPU_PREFILL, _CPU_UPDATE = f"{_PREFILL}, **kwargs)", f"{_UPDATE}, query_start_loc=None, pad_slot_id=None, **kwargs)"
CONV_PREFILL = _declare(
    f"{_CONV}:causal_conv1d_fn", "conv", f"{_PREFILL}, null_block_id=0, metadata=None, validate_data=False)", only="gpu"
)
CONV_UPDATE = _declare(
    f"{_CONV}:causal_conv1d_update",
    "conv",
    f"{_UPDATE}, num_accepted_tokens=None, query_start_loc=None, max_query_len=-1, null_block_id=0, "
    "validate_data=False, out=None$conv_launch_hints)",
    only="gpu",
)
# Some models call the second of each pair, which chooses between the first and a C++ kernel.
CPU_CONV_PREFILLS = [
    _declare(f"{_CPU_CONV}:{name}", "conv", _CPU_PREFILL, only="cpu")
    for name in ("causal_conv1d_fn_cpu", "$cpu_conv_prefill_entry")
]
CPU_CONV_UPDATES = [
    _declare(f"{_CPU_CONV}:{name}", "conv", _CPU_UPDATE, only="cpu")
    for name in ("causal_conv1d_update_cpu", "$cpu_conv_update_entry")
]

# Slots.

BLOCK_TABLES = _declare(
    "vllm.v1.worker.gpu.block_table:BlockTables",
    "slots",
    fields="block_sizes block_tables cp_interleave cp_rank cp_size dcp_sharded slot_mapping_enabled slot_mappings",
    methods={
        # A new argument here would be a new rule for slots, such as a kernel block size.
        "__init__": "(self, block_sizes, max_num_reqs, max_num_batched_tokens, max_num_blocks_per_group, device, "
        "cp_size=1, cp_rank=0, cp_interleave=1, slot_mapping_enabled=None, dcp_sharded=None, "
        "sliding_window_reach=None)",
        "init_block_table_layout_tensors": "(self)",
        "compute_slot_mappings": "(self, idx_mapping, query_start_loc, positions, num_tokens_padded, out=None)",
    },
)
_declare("vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor", "slots", fields="gpu")

# Linear layers, which are the `layer` part's projections and the `moe` part's routers and shared experts.

_LINEAR = f"{_LAYERS}.linear"
_declare(f"{_LINEAR}:ColumnParallelLinear", "moe layer", fields="bias input_size_per_partition prefix quant_method")
_declare(
    f"{_LINEAR}:RowParallelLinear", "moe layer", fields="output_size_per_partition reduce_results skip_bias_add tp_size"
)
FLOAT_LINEAR_METHODS = (
    _declare(
        f"{_LINEAR}:UnquantizedLinearMethod",
        "moe layer",
        fields="weight _cpu_skip_gemm_dispatch",
        methods={"apply": "(self, layer, x, bias=None)"},
    ),
    _declare(f"{_MOE}.router.gate_linear:_GateLinearMethod", "moe layer"),
    _declare(f"{_QWEN4}.low_latency_gemm:Qwen4ExpLowLatencyLinearMethod", QWEN4, late=True),
)
# These methods only run the layer's scheme. Others that wrap one do more, such as rotating the inputs.
_LAYS_OUT = {"process_weights_after_loading": "(self, layer)"}
COMPRESSED_LINEAR = _declare(
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod",
    "moe layer",
    methods=_LAYS_OUT,
)
SCHEME_RUNNERS = (COMPRESSED_LINEAR, _declare(f"{_QUANTIZATION}.quark.quark:QuarkLinearMethod", "moe layer"))
_declare(f"{_QUANTIZATION}.compressed_tensors.compressed_tensors:CompressedTensorsConfig", "moe layer", fields="scheme")
_declare(f"{_QUANTIZATION}.compressed_tensors.schemes:CompressedTensorsW8A8Int8", "moe layer", fields="kernel")
_declare(
    f"{_QUANTIZATION}.fp8:Fp8LinearMethod",
    "moe layer",
    fields="fp8_linear input_scale weight_block_size weight_scale weight_scale_inv",
)
# The kernels that leave a quantised weight and its scales in order, if perhaps transposed, and their formats.
LINEAR_KERNELS = {
    _declare(f"{_KERNELS}.{path}", "moe layer"): format
    for path, format in {
        "$int8_kernels.cutlass:$cutlass_int8": "int8",
        "$int8_kernels.triton:$triton_int8": "int8",
        "$fp8_kernels.cutlass:$cutlass_fp8": "fp8",
        "$fp8_kernels.cutlass:$cutlass_fp8_block": "fp8_block",
        "$fp8_kernels.deep_gemm:$deep_gemm_fp8_block": "fp8_block",
        "$fp8_kernels.flashinfer:$flashinfer_fp8_block": "fp8_block",
        "$fp8_kernels.flashinfer:$dynamic_fp8_block": "fp8_block",
        "$fp8_kernels.triton:$triton_fp8_block": "fp8_block",
    }.items()
}
DYNAMIC_FP8_BLOCK = _declare(f"{_KERNELS}.$fp8_kernels.flashinfer:$dynamic_fp8_block", "quant", fields="fallback")
DEEP_GEMM_FP8_BLOCK = _declare(
    f"{_KERNELS}.$fp8_kernels.deep_gemm:$deep_gemm_fp8_block",
    "quant",
    methods={"apply_block_scaled_mm": "(self, A, B, As, Bs)"},
)
_declare(f"{_KERNELS}.$int8_kernels.cutlass:$cutlass_int8", "moe layer", fields="config")
_declare(f"{_KERNELS}.$int8_config", "moe layer", fields="input_symmetric")
_declare(f"{_KERNELS}.$fp8_kernels.deep_gemm:$deep_gemm_fp8_block", "layer", fields="quant_fp8")
_declare(f"{_LAYERS}.quantization.input_quant_fp8:QuantFP8", "layer", fields="enabled")

# The linear layers that load 4-bit weights.

_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes"
COMPRESSED_INT4_LINEAR = _declare(
    f"{_SCHEMES}:CompressedTensorsWNA16", "moe layer", fields="kernel weight_packed weight_scale weight_zero_point"
)
COMPRESSED_NVFP4_LINEAR = _declare(
    f"{_SCHEMES}:CompressedTensorsW4A4Fp4",
    "moe layer",
    fields="input_global_scale weight_global_scale weight_packed weight_scale",
)
GPTQ_LINEAR, AWQ_LINEAR = (
    _declare(f"{_QUANTIZATION}.{path}", "moe layer", fields="kernel qweight qzeros scales", methods=_LAYS_OUT)
    for path in ("auto_gptq:AutoGPTQLinearMethod", "auto_awq:AutoAWQMarlinLinearMethod")
)
_declare(f"{_KERNELS}:MPLinearKernel", "moe layer", fields="config")
_declare(f"{_KERNELS}:MPLinearLayerConfig", "moe layer", fields="group_size weight_type zero_points")
MODELOPT_LINEAR = _declare(
    f"{_QUANTIZATION}.modelopt:ModelOptLinearMethod", "moe layer", fields="fmt kernel wkey", methods=_LAYS_OUT
)
MODELOPT_NVFP4_WEIGHTS = _declare(
    f"{_QUANTIZATION}.modelopt:KNvfp4Static", "moe layer", fields="weight weight_scale weight_scale_2"
)
# Other formats pad the weights, or do more around the product.
PLAIN_MODELOPT_FORMATS = tuple(
    _declare(f"{_QUANTIZATION}.modelopt:{name}", "moe layer") for name in ("FormatScheme", "_DropInputScale")
)
WEIGHT_ONLY_NVFP4_KERNELS = tuple(
    _declare(f"{_KERNELS}.nvfp4.{path}", "moe layer")
    for path in ("marlin:MarlinNvFp4LinearKernel", "humming:HummingNvFp4LinearKernel")
)

# Routed experts.

ROUTED_EXPERTS = _declare(
    f"{_MOE}.routed_experts:RoutedExperts",
    "moe",
    fields="_loaded_expert_biases apply_router_weight_on_input expert_map expert_map_manager layer_name moe_config "
    "params_dtype quant_config quant_method weight_loader",
    methods={"_get_quant_method": "(self, prefix, quant_config, moe_config)"},
)
# Other subclasses belong to models that reach into vLLM's kernel.
PLAIN_EXPERTS = (
    ROUTED_EXPERTS,
    _declare(f"{_MODELS}.transformers.moe:TransformersRoutedExperts", "moe", late=True),
    _declare(f"{_MODELS}.gpt_oss:GptOssRoutedExperts", "moe", late=True),
)
_declare(
    f"{_MOE}.config:FusedMoEConfig",
    "moe",
    fields="activation device dp_size experts_per_token has_bias hidden_dim hidden_dim_unpadded in_dtype "
    "intermediate_size_per_partition is_act_and_mul is_lora_enabled is_sequence_parallel max_num_tokens moe_backend "
    "moe_parallel_config num_experts num_local_experts router_logits_dtype swiglu_alpha swiglu_beta swiglu_limit",
)
_declare(
    f"{_MOE}.config:FusedMoEParallelConfig",
    "moe",
    fields="all2all_backend dp_rank dp_size enable_eplb ep_size is_sequence_parallel pcp_size sp_size use_ep "
    "use_passthrough_all2all",
)
_declare(f"{_MOE}.expert_map_manager:ExpertMapManager", "moe", fields="num_fused_shared_experts placement_strategy")
MODEL_CLASS = _declare("vllm.model_executor.model_loader.utils:get_model_architecture", "moe", "(model_config)")
REPLACE_PARAMETER = _declare("vllm.model_executor.utils:replace_parameter", "moe", "(layer, param_name, new_tensor)")
WITHOUT_A_KERNEL = _declare(f"{_QUANTIZATION}.online.requantization:skip_checkpoint_backend_selection", "moe", "()")
_declare(
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase",
    "moe",
    fields="accepts_quantized_input is_monolithic moe moe_kernel supports_eplb supports_internal_mk "
    "supports_pre_processed_weights",
    methods={
        "apply_monolithic": "(self, layer, x, router_logits, input_ids=None)",
        "create_weights": "(self, layer, num_experts, hidden_size, intermediate_size_per_partition, params_dtype, "
        "**extra_weight_attrs)",
        "maybe_roundup_sizes": "(self, hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config)",
    },
)
_declare(f"{_MOE}.modular_kernel:FusedMoEKernel", "moe", fields="fused_experts")
# The ways in which weights enter or leave a running worker in the layout of its kernels.
_declare(
    "vllm.v1.worker.gpu_worker:Worker",
    "moe layer",
    methods={
        "reload_weights": "(self, weights_iterator=None, weights_path=None, is_checkpoint_format=True)",
        "save_sharded_state": "(self, path, pattern=None, max_size=None)",
        "save_tensorized_model": "(self, tensorizer_config)",
    },
    late=True,
)


def _moe_method(path: str, fields: str, last_step: str = "process_weights_after_loading") -> Symbol:
    methods = {
        "apply": "(self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)",
        "get_fused_moe_quant_config": "(self, layer)",
        last_step: "(self, layer)",
    }
    return _declare(path, "moe", fields=fields, methods=methods)


def _tensors(*parts: str) -> str:
    return " ".join(f"w13_{part} w2_{part}" for part in parts)


_SCALED, _GPTQ = _tensors("weight", "weight_scale"), _tensors("qweight", "scales", "qzeros")
FLOAT_MOE = _moe_method(f"{_MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod", _tensors("weight", "bias"))
COMPRESSED_INT8_MOE = _moe_method(f"{_COMPRESSED}_w8a8_int8:CompressedTensorsW8A8Int8MoEMethod", _SCALED)
ONLINE_INT8_MOE = _moe_method(
    f"{_QUANTIZATION}.online.int8:Int8OnlineMoEMethod", _tensors("weight", "scale"), "_setup_kernel"
)
FP8_MOE = _moe_method(
    f"{_QUANTIZATION}.fp8:Fp8MoEMethod",
    f"block_quant fp8_backend moe_block_shape weight_scale weight_scale_inv {_tensors('weight')}",
)
COMPRESSED_FP8_MOE = _moe_method(
    f"{_COMPRESSED}_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod",
    f"block_quant fp8_backend weight_block_size weight_quant {_SCALED}",
)
MODELOPT_FP8_MOE = _moe_method(f"{_QUANTIZATION}.modelopt:ModelOptFp8MoEMethod", f"fp8_backend {_SCALED}")
COMPRESSED_INT4_MOE = _moe_method(
    f"{_COMPRESSED}_wna16:CompressedTensorsWNA16MoEMethod",
    f"group_size num_bits symmetric weight_quant {_tensors('weight_packed', 'weight_scale', 'weight_zero_point')}",
)
GPTQ_MOE = _moe_method(f"{_QUANTIZATION}.auto_gptq:AutoGPTQMoEMethod", f"quant_config {_GPTQ}")
AWQ_MOE = _moe_method(f"{_QUANTIZATION}.auto_awq:AutoAWQMoEMethod", f"quant_config {_GPTQ}")
WNA16_MOE = _moe_method(f"{_QUANTIZATION}.moe_wna16:MoeWNA16Method", f"quant_config {_GPTQ}")
MXFP4_MOE = _moe_method(f"{_QUANTIZATION}.mxfp4:GptOssMxfp4MoEMethod", _SCALED)
NVFP4_MOE = _moe_method(
    f"{_QUANTIZATION}.modelopt:ModelOptNvFp4FusedMoE", f"quant_config {_SCALED} {_tensors('weight_scale_2')}"
)
COMPRESSED_NVFP4_MOE = _moe_method(
    f"{_COMPRESSED}_w4a4_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod",
    f"group_size {_tensors('weight_packed', 'weight_scale', 'weight_global_scale')}",
)
# The kernels that keep an FP8 checkpoint's activations in 16 bits.
_declare(f"{_MOE}.oracle.fp8:Fp8MoeBackend", "moe", fields="CPU HUMMING MARLIN")
_declare(f"{_QUANTIZATION}.auto_gptq:AutoGPTQConfig", "moe", fields="group_size quant_type")
_declare("vllm.scalar_type:ScalarType", "moe layer", fields="size_bits")
_declare(f"{_QUANTIZATION}.auto_awq:AutoAWQConfig", "moe", fields="group_size weight_bits zero_point")
_declare(
    f"{_QUANTIZATION}.moe_wna16:MoeWNA16Config",
    "moe",
    fields="full_config group_size has_zp linear_quant_method weight_bits",
)
_declare(f"{_QUANTIZATION}.modelopt:ModelOptNvFp4Config", "moe", fields="group_size")

# Exchanging tokens between ranks: through vLLM's collectives or, under the condition "exchange", through ours.

EP_GROUP = _declare("vllm.distributed:get_ep_group", "moe", "()")
_declare(
    "vllm.distributed:GroupCoordinator",
    "moe",
    fields="device_group rank_in_group",
    methods={
        "dispatch": "(self, hidden_states, topk_weights, topk_ids, is_sequence_parallel=False, extra_tensors=None)",
        "combine": "(self, hidden_states, is_sequence_parallel=False)",
    },
)
# What a step gives: tokens, or an embedding model's vectors.
STEP_OUTPUTS = tuple(
    _declare(f"vllm.v1.worker.gpu.async_utils:{name}", "moe", methods={"get_output": "(self)"}, only="exchange")
    for name in ("AsyncOutput", "AsyncPoolingOutput")
)
_declare("vllm.forward_context:ForwardContext", "moe", fields="dp_metadata", only="exchange")
_declare("vllm.forward_context:DPMetadata", "moe", fields="local_sizes", only="exchange")
_declare("vllm.config:CompilationConfig", "moe", fields="max_cudagraph_capture_size mode", only="exchange")
_declare("vllm.config:ParallelConfig", "moe", fields="distributed_timeout_seconds use_ubatching", only="exchange")

# Whole MoE blocks.

_RUNNER = f"{_MOE}.runner.moe_runner"
RUNNER = _declare(
    f"{_RUNNER}:MoERunner",
    "moe",
    fields="gate moe_config routed_experts routed_input_transform routed_output_transform "
    "routed_scale_mode routed_scaling_factor router shared_expert_gate shared_experts",
    methods={
        "forward": "(self, hidden_states, router_logits, input_ids=None, shared_experts_input=None)",
        "_forward_impl": "(self, hidden_states, router_logits, shared_experts_input, input_ids=None)",
        "_maybe_apply_routed_scale_to_output": "(self, shared_output, fused_output)",
        "_maybe_reduce_final_output": "(self, states, trunc_size, output_is_reduced=None)",
        "_encode_layer_name": "(self)",
    },
)
RUNNER_BY_NAME = _declare(f"{_RUNNER}:get_layer_from_name", "moe", "(layer_name)")
RESOLVE_RUNNER_NAME = _declare(f"{_RUNNER}:_resolve_layer_name", "moe", "(layer_name)")
RUNNER_NAME_TYPE = _declare(f"{_RUNNER}:_layer_name_type", "moe")
FP16_GUARD = _declare(f"{_MOE}.config:RoutedScaleMode.OUTPUT_FP16_GUARD", "moe")
_declare(f"{_MOE}.runner.shared_experts:SharedExperts", "moe", fields="_layer")
PADDING_MASK = _declare(f"{_MOE}.router.base_router:get_moe_padding_mask", "moe", "(num_tokens)")
GATES = (_declare(f"{_MOE}.router.gate_linear:GateLinear", "moe"), _declare(f"{_LINEAR}:ReplicatedLinear", "moe"))
_ROUTES = "_compute_routing _routing_replay_out capture_fn eplb_state global_num_experts renormalize scoring_func top_k"
_CORRECTS = f"{_ROUTES} e_score_correction_bias routed_scaling_factor"
_GROUPS = f"{_CORRECTS} num_expert_group topk_group"
TOP_K_ROUTER = _declare(f"{_MOE}.router.fused_topk_router:FusedTopKRouter", "moe", fields=_ROUTES)
BIAS_ROUTER = _declare(
    f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter",
    "moe",
    fields=f"{_CORRECTS} _hash_indices_table bias_vl",
)
GROUPED_ROUTER = _declare(f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter", "moe", fields=_GROUPS)
CPU_ROUTER = _declare(
    f"{_MOE}.router.cpu_router:CPURouter", "moe", fields=f"{_GROUPS} custom_routing_function use_grouped_topk"
)
# SwiGLU MLPs. Other families import these.
QWEN_MLP = _declare(
    f"{_MODELS}.qwen3_moe:Qwen3MoeMLP", "moe layer", fields="act_fn down_proj expert_gate gate_up_proj", late=True
)
DEEPSEEK_MLP = _declare(f"{_MODELS}.deepseek_v2:DeepseekV2MLP", "moe", fields="down_proj gate_up_proj", late=True)

# The gated delta rule.

_GDN = f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn"
GDN_LAYER = _declare(
    f"{_GDN}:QwenGatedDeltaNetAttention",
    "gdn",
    fields="A_log _checkpoint_alignment _forward_method activation beta_scale cache_config conv1d conv_kernel_size "
    "disable_tp_for_ba_proj dt_bias enable_fused_gdn_spec_decode gqa_interleaved_layout head_k_dim head_v_dim kv_cache "
    "model_config norm num_k_heads num_spec num_v_heads prefix tp_size use_replayssm $ring_cursors "
    "replayssm_buffer_len _plans_replayssm_decode _replayssm_ring_start gdn_prefill_backend "
    "gdn_decode_kernel get_state_dtype get_state_shape in_proj_ba",
    methods={
        "bind_kv_cache": "(self, kv_cache)",
        "forward_cuda": "(self, hidden_states, qkvz_input=None)",
        "_forward_core_fused_norm": "(self, mixed_qkv, b, a, output_gate, core_attn_out)",
        "_forward_core_fused_norm_packed": "(self, mixed_qkvz, ba, core_attn_out)",
        "fix_query_key_value_ordering": "(self, mixed_qkvz, mixed_ba)",
        "split_ba": "(self, ba)",
    },
)
_declare(f"{_LAYERS}.layernorm:RMSNormGated", "gdn", fields="activation bias eps group_size norm_before_gate weight")
CONV_DIM_FIRST = _declare(f"{_LAYERS}.mamba.mamba_utils:is_conv_state_dim_first", "gdn", "()")
CPU_GDN_CORE = _declare(
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention:cpu_gdn_attention_core",
    "gdn",
    "(mixed_qkv, b, a, core_attn_out, layer_name)",
    only="cpu",
)
GDN_METADATA = _declare(
    "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata",
    "gdn",
    fields="checkpoint has_initial_state non_spec_query_start_loc non_spec_state_indices_tensor non_spec_token_indx "
    "num_accepted_tokens num_actual_tokens num_decodes num_prefills num_spec_decodes spec_query_start_loc "
    "spec_state_indices_tensor spec_token_indx prefill_query_start_loc "
    "write_pos_d is_flush_d replayssm_seq_lens_d replayssm_align_block_size "
    "batch_ptr chunk_indices chunk_offsets num_decode_tokens num_prefill_tokens num_spec_decode_tokens nums_dict "
    "prefill_has_initial_state prefill_state_indices spec_sequence_masks token_chunk_offset_ptr",
)
PLAN_RING = _declare(
    f"{_LAYERS}.mamba.ops.ssu_dispatch:plan_replayssm_decode",
    "gdn",
    "(ring_pos, state_batch_indices, write_pos, is_flush, buffer_len, seq_lens=None, align_block_size=0, "
    "pad_slot_id=0)",
)
_declare(f"{_LAYERS}.mamba.checkpoint:MambaPrefillCheckpointMetadata", "gdn", fields="checkpoint_offsets state_indices")
GDN_BUILDER = _declare(
    "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder",
    "gdn",
    fields="decode_cudagraph_max_bs mamba_aligned_state_indices use_full_cuda_graph use_spec_decode vllm_config",
    methods={
        "build": "(self, common_prefix_len, common_attn_metadata, num_accepted_tokens=None, "
        "num_decode_draft_tokens_cpu=None, fast_build=False)",
        "update_block_table": "(self, metadata, blk_table, slot_mapping)",
        "_build_chunk_metadata": "(self, prefill_query_start_loc, prefill_query_start_loc_cpu, device)",
    },
)
_declare(
    "vllm.v1.attention.backend:CommonAttentionMetadata",
    "gdn",
    fields="block_table_tensor is_prefilling max_query_len num_actual_tokens num_reqs query_start_loc seq_lens",
)

# Decoder layers of any family.

BUILD_MODEL = _declare(
    "vllm.model_executor.model_loader.utils:initialize_model",
    "layer",
    "(vllm_config, *, prefix='', model_class=None, model_config=None)",
)
ALL_REDUCE = _declare("vllm.distributed:tensor_model_parallel_all_reduce", "layer", "(input_)")
OUTPUT_GATE = _declare(
    "vllm.kernels.triton.fused_sigmoid_gate_mul:fused_sigmoid_gate_mul", "layer", "(x, gate, $output_gate_options)"
)
_declare(f"{_LAYERS}.attention:Attention", "layer", fields="layer_name")

# The decoder layers of Qwen3-Next and Qwen3.5.

_QWEN = f"{_MODELS}.qwen3_next"
_NVIDIA_QWEN = "vllm.models.qwen3_5.nvidia.model"
_declare(
    f"{_GDN}:QwenGatedDeltaNetAttention",
    "layer",
    fields="head_v_dim in_proj_ba in_proj_qkvz num_v_heads out_proj prefix tp_size",
)
# vLLM registers this function as a torch op of the same name.
_declare(f"{_GDN}:qwen_gdn_attention_core_fused_norm_packed", "layer", "(mixed_qkvz, ba, core_attn_out, layer_name)")
QWEN_ATTENTION = _declare(
    f"{_QWEN}:Qwen3NextAttention",
    "layer rope attention",
    fields="attn attn_output_gate o_proj qkv_proj use_fused_output_gate",
    methods={"_project_qkv_gate": "(self, qkv, positions)"},
    late=True,
)
QWEN_MOE_BLOCK = _declare(f"{_QWEN}:Qwen3NextSparseMoeBlock", "moe layer", late=True)
_declare(f"{_QWEN}:Qwen3NextSparseMoeBlock", "layer", fields="experts", late=True)
QWEN_NORMS = (
    _declare(f"{_LAYERS}.layernorm:GemmaRMSNorm", "layer", fields="variance_epsilon weight"),
    _declare(
        f"{_NVIDIA_QWEN}:Qwen3_5RMSNorm",
        "layer",
        fields="reduce_inputs variance_epsilon weight",
        methods={"forward_fused": "(self, x, residual, linear, *, write_y=False)"},
        only="cuda",
        late=True,
    ),
)


def _qwen_decoder(path: str, only: str = "") -> Symbol:
    return _declare(
        path,
        "layer",
        fields="input_layernorm layer_scale layer_type linear_attn mlp post_attention_layernorm self_attn "
        "use_attn_reduce_scatter_for_moe",
        methods={"forward": "(self, hidden_states, residual, positions, **kwargs)"},
        only=only,
        late=True,
    )


NVIDIA_QWEN3_5_DECODER = _qwen_decoder(f"{_NVIDIA_QWEN}:Qwen3_5DecoderLayer", only="cuda")
QWEN3_5_DECODER = _qwen_decoder(f"{_MODELS}.qwen3_5:Qwen3_5DecoderLayer", only="gpu")
QWEN3_NEXT_DECODER = _qwen_decoder(f"{_QWEN}:Qwen3NextDecoderLayer")

# Qwen4.

PLACE_SHARED_EXPERT = _declare(
    f"{_QWEN}:Qwen3NextSparseMoeBlock.$place_shared_expert", "moe", "(self, vllm_config)", late=True
)
QWEN4_MOE_BLOCK = _declare(f"{_QWEN4}.model:Qwen4ExpSparseMoeBlock", QWEN4, late=True)
QWEN4_DECODER = _declare(
    f"{_QWEN4}.model:Qwen4ExpDecoderLayer",
    QWEN4,
    fields="attn_hyper_connection layer_type linear_attn self_attn use_hc_sequence_parallel",
    late=True,
)
_declare(f"{_QWEN4}.hyperconnection:GatedResidual", QWEN4, fields="hc_norm", late=True)
_declare(f"{_QWEN4}.qsa:Qwen4ExpQSAAttention", QWEN4, fields="head_dim o_proj qkv_proj", late=True)

# The drafts' head.

SHARE_HEAD = _declare(
    "vllm.v1.worker.gpu.spec_decode.eagle.utils:share_target_lm_head",
    "draft",
    "(draft_model, target_lm_head, quantization, can_share=True)",
)
REFRESH_HEADS = _declare(f"{_QUANTIZATION}.online.lm_head:refresh_quantized_lm_heads", "draft", "(model)")
LOGITS_PROCESSOR = _declare(
    f"{_LAYERS}.logits_processor:LogitsProcessor",
    "draft",
    fields="head_dtype",
    methods={"_apply_head": "(self, lm_head, hidden_states, embedding_bias)"},
)
LM_HEAD = _declare(
    f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead", "draft", fields="org_vocab_size quant_method tp_size"
)
PLAIN_HEAD = _declare(f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod", "draft")
_declare("vllm.config:VllmConfig", "draft", fields="speculative_config")
_declare("vllm.config:SpeculativeConfig", "draft", fields="draft_sample_method method")

# The parts that take over from a loaded worker. All else that `router` uses is declared for `moe` and `layer`, without
# which it serves nothing.

_GPU = "vllm.v1.worker.gpu"
_declare("vllm.v1.worker.gpu_worker:Worker", "quant router rope attention head step", fields="model_runner", late=True)
_declare("vllm.platforms:current_platform", "quant router rope attention head", fields="is_fp8_fnuz")
_declare(
    f"{_GPU}.model_runner:GPUModelRunner", "quant router rope attention", fields="get_draft_model get_model", late=True
)
_declare(f"{_QWEN}:Qwen3NextSparseMoeBlock", "router", fields="replicate_shared_expert tp_size", late=True)

# Attention, and what comes before it.

# Its module loads only beside its library, so the class is recognised by its name.
FLASH_ATTENTION = "FlashAttentionImpl"
_declare(
    f"{_QWEN}:Qwen3NextAttention",
    "rope attention",
    fields="k_norm q_norm rotary_emb use_fused_qk_norm_rope_gate",
    late=True,
)
_declare(f"{_LAYERS}.attention:Attention", "moe layer", fields="head_size num_kv_heads")
_declare(f"{_LAYERS}.mamba.abstract:MambaBase", "moe layer", fields="get_state_dtype get_state_shape")
_declare(
    f"{_LAYERS}.attention:Attention",
    "rope attention",
    fields="attn_type head_size impl kv_cache kv_cache_dtype kv_sharing_target_layer_name layer_name num_heads "
    "num_kv_heads",
    methods={"forward": "(self, query, key, value, output_shape=None, output_dtype=None)"},
)
_declare(f"{_LAYERS}.layernorm:GemmaRMSNorm", "rope attention", fields="variance_epsilon weight")
_declare(f"{_LAYERS}.rotary_embedding:MRotaryEmbedding", "rope", fields="cos_sin_cache mrope_section")
_declare("vllm.forward_context:ForwardContext", "rope", fields="slot_mapping")
_declare("vllm.config:VllmConfig", "rope attention", fields="parallel_config")
_declare(
    "vllm.config:ParallelConfig", "rope attention", fields="decode_context_parallel_size prefill_context_parallel_size"
)
_FLASH = "vllm.v1.attention.backends.flash_attn"
_declare(
    f"{_FLASH}:{FLASH_ATTENTION}",
    "attention",
    fields="alibi_slopes logits_soft_cap scale sinks sliding_window",
    methods={
        "forward": "(self, layer, query, key, value, kv_cache, attn_metadata, output, output_scale=None, "
        "output_block_scale=None)"
    },
    only="cuda",
    late=True,
)
FLASH_METADATA = _declare(
    f"{_FLASH}:FlashAttentionMetadata",
    "attention",
    fields="block_table causal max_query_len max_seq_len mm_prefix_query_range_tensor num_actual_tokens "
    "query_start_loc rswa_prefix_lens seq_lens slot_mapping",
    only="cuda",
    late=True,
)
_declare("vllm.config:VllmConfig", "attention", fields="speculative_config uniform_decode_query_len")
_declare("vllm.config:CUDAGraphMode", "attention", methods={"mixed_mode": "(self)"})

# The model runner and its sampler.

_SAMPLING = "head step"
MODEL_RUNNER = _declare(
    f"{_GPU}.model_runner:GPUModelRunner",
    _SAMPLING,
    fields="device masked_token_ids model model_config model_state sampler vllm_config",
    methods={
        "sample": "(self, hidden_states, input_batch, grammar_output)",
        "execute_model": "(self, scheduler_output, intermediate_tensors=None, dummy_run=False, "
        "skip_attn_for_dummy_run=False, is_profile=False, context_len=0, valid_dummy_state_slots=False, "
        "randomize_inputs=False)",
    },
    late=True,
)
SAMPLER = _declare(
    f"{_GPU}.sample.sampler:Sampler",
    _SAMPLING,
    fields="compute_nans logits_processors return_sampling_mask sampling_states thinking_budget_state "
    "trace_replay_state",
    methods={"get_logprobs_dims": "(self, idx_mapping_np)"},
    late=True,
)
_declare(
    f"{_GPU}.sample.states:SamplingStates",
    _SAMPLING,
    fields="min_p seeds temperature top_k top_p vocab_size",
    late=True,
)
_declare(
    f"{_GPU}.sample.thinking_budget:ThinkingBudgetState", _SAMPLING, fields="enabled use_thinking_budget", late=True
)
# The logits processors that every sampler has, in its order.
PROCESSORS = (
    _declare(f"{_GPU}.sample.logit_bias:LogitBiasState", _SAMPLING, fields="use_logit_bias", late=True),
    _declare(f"{_GPU}.sample.penalties:PenaltiesState", _SAMPLING, fields="use_penalty", late=True),
    _declare(f"{_GPU}.sample.bad_words:BadWordsState", _SAMPLING, fields="num_bad_words", late=True),
)
HOST_BUFFER = _declare(f"{_GPU}.buffer_utils:UvaBackedTensor", _SAMPLING, fields="gpu np")
_declare(
    f"{_GPU}.input_batch:InputBatch",
    _SAMPLING,
    fields="idx_mapping idx_mapping_np logits_indices num_reqs positions",
    late=True,
)
EMBEDDING = _declare(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding", _SAMPLING)
_declare("vllm.config:VllmConfig", _SAMPLING, fields="lora_config speculative_config")

# The model's own head.

_declare(f"{_GPU}.model_runner:GPUModelRunner", "head", methods={"on_target_weights_replaced": "(self)"}, late=True)
_declare(
    f"{_GPU}.model_states.interface:ModelState",
    "head",
    methods={"compute_sample_logits": "(self, hidden_states)"},
    late=True,
)
_declare(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding", "head", fields="org_vocab_size tp_size")
_declare("vllm.config:ModelConfig", "head", fields="dtype enable_sleep_mode")
GREEDY_ARGMAX = _declare(f"{_GPU}.sample.greedy_argmax:greedy_argmax", "head", "(logits)", late=True)
_declare(f"{_GPU}.sample.sampler:Sampler", "head", fields="sample", late=True)
_declare(f"{_GPU}.input_batch:InputBatch", "head", fields="num_draft_tokens", late=True)
_declare("vllm.v1.core.sched.output:SchedulerOutput", "head", fields="scheduled_cached_reqs scheduled_new_reqs")
_declare("vllm.v1.core.sched.output:CachedRequestData", "head", fields="req_ids")
_declare("vllm.config:SpeculativeConfig", "head", fields="rejection_sample_method")

# Steady steps.

# After any of these, the runner may have other tensors.
RUNNER_RESETS = "capture_model initialize_kv_cache reload_weights shutdown update_max_model_len"
# The builders whose work for a full graph depends only on the batch's size, and on tensors that are on the card.
REPLAYABLE_BUILDERS = ("FlashAttentionMetadataBuilder", "GDNAttentionMetadataBuilder", "TritonAttentionMetadataBuilder")
_declare(
    f"{_GPU}.model_runner:GPUModelRunner",
    "step",
    fields=f"{RUNNER_RESETS} attn_groups block_tables decode_query_len input_buffers kv_cache_config max_model_len "
    "req_states speculator",
    methods={
        "prepare_inputs": "(self, scheduler_output, batch_req_state, batch_desc, num_active_loras)",
        "prepare_attn": "(self, input_batch)",
        "postprocess_sampled": "(self, idx_mapping, sampled_tokens, num_sampled, num_rejected, query_start_loc=None, "
        "draft_tokens=None)",
    },
    late=True,
)
_HOST_VIEW = "idx_mapping_np num_computed_prefill_tokens_np prefill_len_np req_ids"
_declare(
    f"{_GPU}.model_runner:BatchReqState",
    "step",
    fields=f"has_prefill num_draft_tokens_np num_scheduled_tokens num_tokens {_HOST_VIEW}",
    late=True,
)
_declare(
    f"{_GPU}.input_batch:InputBatch",
    "step",
    fields="cu_num_logits expanded_idx_mapping has_structured_output_reqs input_ids num_computed_tokens_np "
    f"num_reqs_after_padding num_tokens query_start_loc seq_lens seq_lens_cpu_upper_bound {_HOST_VIEW}",
    late=True,
)
_declare(f"{_GPU}.input_batch:InputBuffers", "step", fields="input_ids positions seq_lens", late=True)
PREPARE_POSITIONS = _declare(
    f"{_GPU}.input_batch:prepare_pos_seq_lens",
    "step",
    "(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens)",
    late=True,
)
PREPARE_TOKENS = _declare(
    f"{_GPU}.input_batch:combine_sampled_and_draft_tokens",
    "step",
    "(input_ids, idx_mapping, last_sampled_tokens, query_start_loc, seq_lens, prefill_len, draft_tokens, "
    "cu_num_logits, num_logits, num_new_sampled_tokens=1)",
    late=True,
)
_declare(
    f"{_GPU}.states:RequestState",
    "step",
    fields="draft_tokens last_sampled_tokens num_computed_tokens num_computed_tokens_np prefill_len",
    late=True,
)
HYBRID_STATE = _declare(f"{_GPU}.model_states.mamba_hybrid:MambaHybridModelState", "head step", late=True)
_declare(
    f"{_GPU}.model_states.mamba_hybrid:MambaHybridModelState",
    "step",
    fields="_replayssm_query_start_loc mm_prefix_ranges recoverssm rope_state",
    methods={
        "preprocess_state": "(self, input_batch, block_tables, kv_cache_config, num_computed_tokens)",
        "prepare_attn": "(self, input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, "
        "kv_cache_config, for_capture=False, ubatch_idx=0, model_specific_attn_metadata=None)",
        "prepare_inputs": "(self, input_batch, req_states)",
    },
    late=True,
)
_declare(f"{_GPU}.sample.output:SamplerOutput", "step", fields="num_rejected num_sampled sampled_token_ids", late=True)
_declare(f"{_GPU}.cudagraph_utils:BatchExecutionDescriptor", "step", fields="cg_mode", late=True)
FULL_GRAPH = _declare("vllm.config.compilation:CUDAGraphMode.FULL", "attention step")
_declare("vllm.config:CUDAGraphMode", "step", methods={"has_full_cudagraphs": "(self)"})
_declare("vllm.config:CompilationConfig", "attention step", fields="cudagraph_mode")
_declare("vllm.v1.core.sched.output:SchedulerOutput", "step", fields="has_structured_output_requests")
GDN_STEP_TENSORS = "non_spec_state_indices_tensor num_accepted_tokens spec_query_start_loc spec_state_indices_tensor"
_declare("vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata", "step", fields=GDN_STEP_TENSORS)
MASK_UPLOADS = (
    _declare("vllm.v1.attention.backends.gdn_attn:async_tensor_h2d", "step"),
    _declare(f"{_GPU}.model_states.mamba_hybrid:async_tensor_h2d", "step", late=True),
)
MTP_DRAFTER = _declare(
    f"{_GPU}.spec_decode.mtp.speculator:MTPSpeculator",
    "step",
    fields="_run_model can_reuse_target_attn_metadata decode_cudagraph_manager draft_logits prefill_cudagraph_manager",
    methods={
        "propose": "(self, input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, "
        "num_sampled, num_rejected, last_sampled, next_prefill_tokens, temperature, seeds, dp_sync_state=None, "
        "dummy_run=False, skip_attn_for_dummy_run=False, mm_inputs=None, is_profile=False, "
        "num_speculative_tokens=None)"
    },
    late=True,
)
_declare(f"{_GPU}.cudagraph_utils:CudaGraphManager", "step", methods={"run_fullgraph": "(self, desc)"}, late=True)
_declare("vllm.config:SpeculativeConfig", "attention step", fields="enable_adaptive_verification")
_declare(f"{_LAYERS}.attention_layer_base:AttentionLayerBase", "step", fields="get_attn_backend")
_declare("vllm.v1.attention.backend:AttentionBackend", "step", fields="get_builder_cls")
_declare("vllm.config:VllmConfig", "step", fields="attention_config cache_config kv_transfer_config parallel_config")
_declare("vllm.config:ParallelConfig", "step", fields="use_ubatching world_size_across_dp")
_declare("vllm.config:CacheConfig", "step", fields="kv_sharing_fast_prefill")
_declare("vllm.config:AttentionConfig", "step", fields="hisparse_config")
_declare("vllm.config:ModelConfig", "step", fields="rswa_window")
