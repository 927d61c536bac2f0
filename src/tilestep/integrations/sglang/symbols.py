"""Every name of SGLang's that this adapter touches. The `late` ones are checked in a scheduler, before it loads."""

from functools import partial

from tilestep.integrations.common.symbols import Symbol, SymbolTable
from tilestep.integrations.sglang.obstacles import FLAGS, PARTS

SUPPORTED = "1.0.1"
TABLE = SymbolTable(lambda: {"srt": "sglang.srt", "run": "sglang.srt.model_executor", "layers": "sglang.srt.layers"})
_EVERY = " ".join(PARTS)
_every, _moe, _gdn, _layer = (partial(TABLE.declare, parts=parts, late=True) for parts in (_EVERY, *PARTS))

# The scheduler.

RUNNER = TABLE.declare(
    "$run.model_runner:ModelRunner", _EVERY, fields="attn_backend device model model_config server_args",
    methods={"load_model": "(self)", "model_context": "(self)",
             "init_cuda_graphs": "(self, capture_decode_cuda_graph=True)"},
)  # fmt: skip
PLATFORM = _every("$srt.platforms:current_platform", fields="is_cuda")
RESOLVED = _every("$srt.arg_groups.model_override_base:resolved_view", signature="(server_args)")
_every("$srt.server_args:ServerArgs", fields=f"enable_deterministic_inference max_prefill_tokens {' '.join(FLAGS)}")
_every("$srt.configs.model_config:ModelConfig", fields="hf_config")
CONTEXT = _every("$run.forward_context:ForwardContext", fields="attn_backend")
IN_CONTEXT = _every("$run.forward_context:forward_context", signature="(ctx, *, forward_batch=None)")

# The decoder layers, and what they are made of.

_NORMS = "input_layernorm post_attention_layernorm mlp"
_RECURRENT = partial(_every, fields=f"{_NORMS} linear_attn")
_ATTENDS = {"self_attention": "(self, positions, hidden_states, forward_batch)"}
_ATTENDING = partial(_every, fields=f"{_NORMS} qkv_proj o_proj", methods=_ATTENDS)
DECODERS = (
    _RECURRENT("$srt.models.qwen3_5:Qwen3_5LinearDecoderLayer"),
    _ATTENDING("$srt.models.qwen3_5:Qwen3_5AttentionDecoderLayer"),
    _RECURRENT("$srt.models.qwen3_next:Qwen3HybridLinearDecoderLayer"),
    _ATTENDING("$srt.models.qwen3_next:Qwen3HybridAttentionDecoderLayer"),
)
MLP = _every("$srt.models.qwen2_moe:Qwen2MoeMLP", fields="act_fn down_proj gate_up_proj")
_every("$layers.linear:LinearBase", fields="input_size output_size quant_method scheme")
_layer("$layers.layernorm:GemmaRMSNorm", fields="variance_epsilon weight")
STREAM = _layer(
    "$layers.layer_boundary.residual.stream:ResidualStream",
    methods={"export": "(self, hidden, *, takes_handoff=False)", "from_handoff": "(hidden, residual, update)"},
)
PLAIN_ADD = _layer("$layers.layer_boundary.residual.add_norm:PLAIN_ADD")


def _method(path: str, fields: str = "", parts: str = "moe") -> Symbol:
    module = path.replace("compressed_", "compressed_tensors.schemes.compressed_tensors_")
    return TABLE.declare(f"$layers.quantization.{module}", parts, fields=fields, late=True)


# Unless one of these fields is set, they leave float, int8 and FP8 weights in a checkpoint's order.
REORDERS = ("use_marlin", "use_mxfp8", "is_fp4_expert", "w2_weight_block_size", "w13_swiglu_interleaved")
PLAIN_LINEARS = (
    _method("unquant:UnquantizedLinearMethod", "apply", "moe layer"),
    _method("fp8:Fp8LinearMethod", "use_marlin use_mxfp8 weight_block_size", "moe layer"),
    _method("compressed_w8a8_fp8:CompressedTensorsW8A8Fp8", "weight_block_size", "moe layer"),
    _method("compressed_w8a8_int8:CompressedTensorsW8A8Int8", "input_symmetric", "moe layer"),
    _method("w8a8_int8:W8A8Int8LinearMethod", "", "moe layer"),
    _method("modelopt_quant:ModelOptFp8LinearMethod", "use_marlin", "moe layer"),
)
PLAIN_EXPERTS = (
    _method("unquant:UnquantizedFusedMoEMethod", "w13_swiglu_interleaved"),
    _method("fp8:Fp8MoEMethod", "use_marlin use_mxfp8 is_fp4_expert weight_block_size w2_weight_block_size"),
    _method("compressed_w8a8_fp8_moe:CompressedTensorsW8A8Fp8MoE", "use_marlin weight_block_size"),
    _method("w8a8_int8:W8A8Int8MoEMethod"),
    _method("modelopt_quant:ModelOptFp8MoEMethod"),
)
GPTQ = _method("gptq.schemes.gptq_moe:GPTQMarlinMoEScheme", "quant_config w13_qweight w13_scales")
AWQ = _method("awq.schemes.awq_moe:AWQMoEScheme", "quant_config w13_qweight w13_qzeros w13_scales")
COMPRESSED_INT4 = _method("compressed_wNa16_moe:CompressedTensorsWNA16MoE", "actorder group_size num_bits sym")
COMPRESSED_NVFP4 = _method("compressed_w4a16_nvfp4_moe:CompressedTensorsW4A16Nvfp4MoE", "w13_weight_global_scale")
MODELOPT_NVFP4 = _method("modelopt_quant:ModelOptNvFp4FusedMoEMethod", "w13_weight_scale_2")
_method("gptq.gptq:GPTQMarlinConfig", "desc_act group_size is_sym weight_bits")
_method("awq.awq:AWQMarlinConfig", "group_size zero_point")

# The MoE block.

BLOCK = _moe(
    "$srt.models.qwen2_moe:Qwen2MoeSparseMoeBlock",
    fields="experts gate num_fused_shared_experts reduce_results shared_expert shared_expert_gate topk",
    methods={"forward": "(self, hidden_states, forward_batch=None, defer_finalize=False)"},
)
EXPERTS = _moe(
    "$layers.moe.fused_moe_triton.layer:FusedMoE",
    fields="hidden_size intermediate_size_per_partition is_draft layer_id num_experts params_dtype quant_method "
    "runner_backend scheme top_k",
    methods={"forward": "(self, hidden_states, topk_output, pre_quant_input=None)"},
)
ROUTES = _moe("$layers.moe.topk:StandardTopKOutput", signature="(topk_weights, topk_ids, router_logits)")
_moe("$layers.moe.topk:TopK", fields="topk_config")
_moe("$layers.moe.topk:TopKConfig", fields="renormalize top_k")
# It refuses to update a model in which any module has a `_derived_weight_cache_error`.
_moe("$run.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error")

# The delta rule.

_PROJECTS = {"forward": "(self, hidden_states, forward_batch)", "_forward_input_proj": "(self, hidden_states)"}
_MIXER = partial(_every, parts="gdn layer", fields="attn in_proj_ba in_proj_qkvz norm out_proj", methods=_PROJECTS)
_MIXER("$srt.models.qwen3_5:Qwen3_5GatedDeltaNet")
INTERLEAVED_MIXER = _MIXER("$srt.models.qwen3_next:Qwen3GatedDeltaNet")
_gdn(
    "$layers.radix_linear_attention:RadixLinearAttention",
    fields="A_log bias conv_weights dt_bias head_k_dim head_v_dim layer_id num_k_heads num_v_heads",
)
_gdn("sglang.kernels.ops.attention.fla.layernorm_gated:RMSNorm", fields="activation eps weight")
_gdn("sglang.kernels.ops.attention.fla.fused_norm_gate:FusedRMSNormGated", fields="activation eps weight")
_gdn("$layers.attention.hybrid_linear_attn_backend:HybridLinearAttnBackend", fields="linear_attn_backend")
BACKEND = _gdn(
    "$layers.attention.linear.gdn_backend:GDNAttnBackend", fields="forward_metadata req_to_token_pool",
    methods={"init_forward_metadata": "(self, forward_batch)", "state_layer_cache": "(self, layer_id)",
    "_track_mamba_state_decode": "(self, forward_batch, conv_states, ssm_states, cache_indices, layer_id=None)"},
)  # fmt: skip
_gdn(
    "$layers.attention.mamba.mamba2_metadata:ForwardMetadata",
    fields="has_mamba_track_mask mamba_cache_indices mamba_track_indices query_start_loc",
)
_gdn("$srt.mem_cache.memory_pool:MambaPool.State", fields="conv temporal")
_gdn("$srt.mem_cache.memory_pool:HybridReqToTokenPool", methods={"get_mamba_indices": "(self, req_indices)"})
BATCH = _every(
    "$run.forward_batch_info:ForwardBatch",
    fields="extend_prefix_lens forward_mode mamba_track_mask mamba_track_seqlens residual_stream",
)
MODE = _gdn("$run.forward_mode:ForwardMode", fields="DECODE EXTEND MIXED")
CURRENT_BACKEND = _gdn("$run.forward_context:get_attn_backend", signature="()")
GRAPH_BREAK = _gdn("$run.runner_backend_utils.breakable_cuda_graph:eager_on_graph")
IN_FULL_GRAPH = _gdn("$run.runner_utils.prefill_graph:is_in_full_prefill_graph", signature="()")
CHUNK_SIZE = _gdn("$srt.runtime_context:mamba_cache_chunk_size", signature="()")
CHECKPOINT_OFFSETS = _gdn(
    "sglang.kernels.ops.mamba.sconv_tracking:track_window_ends", signature="(*, track_seqlens, prefix_lens, chunk_size)"
)


def is_decoder(module: object) -> bool:
    """A subclass is not one: Qwen4's have other residuals, and kernels that read the experts themselves."""
    return any(kind.is_class_of(module) for kind in DECODERS)
