"""Some well-known models, under config.json's keys, for use with no network.

A key that is left out has the right value by default in the family's config class in transformers.
"""

from typing import Any, NamedTuple

from tilestep.harness.families.moe.tables import GRANITE, MOE_SHAPES


class Preset(NamedTuple):
    hub_name: str
    config: dict[str, Any]
    format: str = "bf16"  # That of the checkpoint on the hub. The config leaves it out.


def _moe(
    model_type: str,
    architecture: str,
    layers: int,
    vocabulary: int,
    shape: tuple[int, int, int, int],
    size_key: str = "moe_intermediate_size",
    count_key: str = "num_experts",
    **others: Any,
) -> dict[str, Any]:
    sizes = dict(zip(("hidden_size", size_key, count_key, "num_experts_per_tok"), shape, strict=True))
    names = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
    return {**names, "num_hidden_layers": layers, "vocab_size": vocabulary, **sizes, **others}


_GATED_DELTA_HYBRID: dict[str, Any] = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "shared_expert_intermediate_size": 512,
}
_QWEN3_5: dict[str, Any] = {**_GATED_DELTA_HYBRID, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
_LARGE_QWEN3_5: dict[str, Any] = {
    **_QWEN3_5, "linear_num_value_heads": 64, "num_attention_heads": 32, "shared_expert_intermediate_size": 1024,
}  # fmt: skip
_DENSE_QWEN3_5: dict[str, Any] = {
    **{key: value for key, value in _QWEN3_5.items() if "expert" not in key},
    "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 64,
    "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "linear_num_value_heads": 48,
    "num_attention_heads": 24, "num_key_value_heads": 4,
}  # fmt: skip
# These are the sizes that vLLM's own kernels for Qwen4-35B-A3B build in. Its table of n-gram embeddings is left out.
_QWEN4: dict[str, Any] = {
    **_QWEN3_5, "hc_count": 4, "hc_lowrank": 256, "output_gate_type": "sigmoid", "indexer_n_heads": 4,
    "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}  # fmt: skip
PRESETS = {
    "qwen3.5-35b": Preset(
        "Qwen/Qwen3.5-35B-A3B",
        _moe("qwen3_5_moe_text", "Qwen3_5Moe", 40, 248320, (2048, 512, 256, 8), **_QWEN3_5),
    ),
    "qwen3.5-27b": Preset("Qwen/Qwen3.5-27B", _DENSE_QWEN3_5),
    "qwen3.5-122b": Preset(
        "Qwen/Qwen3.5-122B-A10B",
        _moe("qwen3_5_moe_text", "Qwen3_5Moe", 48, 248320, (3072, 1024, 256, 8), **_LARGE_QWEN3_5),
    ),
    "qwen3.5-397b": Preset(
        "Qwen/Qwen3.5-397B-A17B",
        _moe("qwen3_5_moe_text", "Qwen3_5Moe", 60, 248320, (4096, 1024, 512, 10), **_LARGE_QWEN3_5),
    ),
    "qwen4-35b": Preset(
        "Qwen/Qwen4-35B-A3B", _moe("qwen4_exp_text", "Qwen4Exp", 40, 248320, (2048, 512, 256, 8), **_QWEN4)
    ),
    "qwen3-next": Preset(
        "Qwen/Qwen3-Next-80B-A3B-Instruct",
        _moe("qwen3_next", "Qwen3Next", 48, 151936, MOE_SHAPES["Qwen3-Next"], **_GATED_DELTA_HYBRID),
    ),
    "qwen3-30b": Preset(
        "Qwen/Qwen3-30B-A3B",
        _moe(
            "qwen3_moe", "Qwen3Moe", 48, 151936, MOE_SHAPES["Qwen3-30B"],
            num_attention_heads=32, num_key_value_heads=4, head_dim=128, norm_topk_prob=True,
        ),
    ),
    "deepseek-v3": Preset(
        "deepseek-ai/DeepSeek-V3",
        _moe(
            "deepseek_v3", "DeepseekV3", 61, 129280, (7168, 2048, 256, 8), count_key="n_routed_experts",
            first_k_dense_replace=3, scoring_func="sigmoid", topk_method="noaux_tc", routed_scaling_factor=2.5,
        ),
        "fp8_block",
    ),
    "deepseek-v2-lite": Preset(
        "deepseek-ai/DeepSeek-V2-Lite",
        _moe(
            "deepseek_v2", "DeepseekV2", 27, 102400, MOE_SHAPES["DeepSeek-V2-Lite"], count_key="n_routed_experts",
            first_k_dense_replace=1, intermediate_size=10944, num_attention_heads=16, num_key_value_heads=16,
            q_lora_rank=None, n_shared_experts=2, n_group=1, topk_group=1,
        ),
    ),
    "olmoe": Preset(
        "allenai/OLMoE-1B-7B-0924", _moe("olmoe", "Olmoe", 16, 50304, MOE_SHAPES["OLMoE"], "intermediate_size")
    ),
    "granite": Preset(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        _moe(
            "granitemoe", "GraniteMoe", 24, 49155, GRANITE, "intermediate_size", "num_local_experts",
            num_attention_heads=16, num_key_value_heads=8, attention_multiplier=0.015625,
        ),
    ),
}  # fmt: skip
