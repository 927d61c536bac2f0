"""The `quantization_config` of a model whose format the user has only named."""

from collections.abc import Sequence
from typing import Any

_ALIASES = {"float": "bf16", "w8a8": "int8"}
# What published FP8 checkpoints leave in bf16, in each layer.
_KEPT_FROM_FP8 = (
    "linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.in_proj_ba",
    "mlp.gate", "mlp.shared_expert_gate", "block_sparse_moe.gate",
)  # fmt: skip
_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
# compressed-tensors' layout, type of number, weights and inputs.
_OF_EXPERTS: dict[str, tuple[str, str, dict[str, Any], dict[str, Any] | None]] = {
    "int4": ("pack-quantized", "int", {"num_bits": 4, "strategy": "group", "group_size": 128}, None),
    "int8": ("int-quantized", "int", {"num_bits": 8, "strategy": "channel"}, _BY_TOKEN),
    "fp8": ("float-quantized", "float", {"num_bits": 8, "strategy": "channel"}, _BY_TOKEN),
    "nvfp4": ("nvfp4-pack-quantized", "float", {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}, None),
}
FORMATS = ("bf16", "fp8_block", *_OF_EXPERTS)


def quantization_config(given: str, layers: int, formats: Sequence[str] = FORMATS) -> dict[str, Any] | None:
    """FP8 in blocks covers the projections too, and the other formats only the routed experts."""
    format = _ALIASES.get(given.lower(), given.lower())
    if format not in formats:
        raise ValueError(f"--format is {given!r}; expected one of {', '.join(formats)}")
    if format == "bf16":
        return None
    if format == "fp8_block":
        kept = [f"model.layers.{layer}.{module}" for layer in range(layers) for module in _KEPT_FROM_FP8]
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {**scheme, "modules_to_not_convert": ["lm_head", "mtp.fc", *kept]}
    layout, number, weights, inputs = _OF_EXPERTS[format]
    common = {"type": number, "symmetric": True}
    group = {"targets": [r"re:.*\.experts\..*"], "weights": common | weights}
    group |= {"input_activations": common | inputs} if inputs else {}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {format: group}}
