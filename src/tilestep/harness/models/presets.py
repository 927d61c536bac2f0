"""The sizes of some well-known models, under config.json's keys, for use with no network."""

from typing import Any, NamedTuple

from tilestep.harness.families.moe.tables import GRANITE, MOE_SHAPES


class Preset(NamedTuple):
    hub_name: str
    config: dict[str, Any]


def _moe(model_type: str, layers: int, shape: tuple[int, int, int, int], **others: int) -> dict[str, Any]:
    keys = ("hidden_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok")
    return {"model_type": model_type, "num_hidden_layers": layers, **dict(zip(keys, shape, strict=True)), **others}


_QWEN3_NEXT_CONV = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
PRESETS = {
    "qwen3-next": Preset(
        "Qwen/Qwen3-Next-80B-A3B-Instruct", _moe("qwen3_next", 48, MOE_SHAPES["Qwen3-Next"], **_QWEN3_NEXT_CONV)
    ),
    "qwen3-30b": Preset("Qwen/Qwen3-30B-A3B", _moe("qwen3_moe", 48, MOE_SHAPES["Qwen3-30B"])),
    "deepseek-v3": Preset(
        "deepseek-ai/DeepSeek-V3", _moe("deepseek_v3", 61, (7168, 2048, 256, 8), first_k_dense_replace=3)
    ),
    "deepseek-v2-lite": Preset(
        "deepseek-ai/DeepSeek-V2-Lite", _moe("deepseek_v2", 27, MOE_SHAPES["DeepSeek-V2-Lite"], first_k_dense_replace=1)
    ),
    "olmoe": Preset("allenai/OLMoE-1B-7B-0924", _moe("olmoe", 16, MOE_SHAPES["OLMoE"])),
    "granite": Preset("ibm-granite/granite-3.1-1b-a400m-instruct", _moe("granitemoe", 24, GRANITE)),
}
