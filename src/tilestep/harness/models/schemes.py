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
_OF_EVERY_LINEAR = {"all_int4": "int4", "all_nvfp4": "nvfp4"}
_KEPT_FROM_4_BITS = (
    "lm_head", r"re:.*mtp\.fc.*", r"re:.*\.gate$", "re:.*_gate$", "re:.*in_proj_(a|b|ba)$", "re:.*conv1d",
)  # fmt: skip
# In ModelOpt's mixed precision, the mixers' projections are FP8 and the MLPs are NVFP4.
_MIXERS = (
    *(f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj")),
    *(f"self_attn.{name}_proj" for name in "qkvo"),
)
_MLPS = (
    "mlp.experts",
    *(f"{mlp}.{name}_proj" for mlp in ("mlp", "mlp.shared_expert") for name in ("gate", "up", "down")),
)
FORMATS = ("bf16", "fp8_block", *_OF_EXPERTS, *_OF_EVERY_LINEAR, "mixed")


def quantization_config(given: str, layers: int, formats: Sequence[str] = FORMATS) -> dict[str, Any] | None:
    """`fp8_block`, `mixed` and the `all_` formats cover the projections too, and the others only the routed experts."""
    format = _ALIASES.get(given.lower(), given.lower())
    if format not in formats:
        raise ValueError(f"--format is {given!r}; expected one of {', '.join(formats)}")
    if format == "bf16":
        return None
    if format == "fp8_block":
        kept = [f"model.layers.{layer}.{module}" for layer in range(layers) for module in _KEPT_FROM_FP8]
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {**scheme, "modules_to_not_convert": ["lm_head", "mtp.fc", *kept]}
    if format == "mixed":
        return _mixed_precision(layers)
    layout, number, weights, inputs = _OF_EXPERTS[_OF_EVERY_LINEAR.get(format, format)]
    common = {"type": number, "symmetric": True}
    group = {"targets": [r"re:.*\.experts\..*"], "weights": common | weights}
    group |= {"input_activations": common | inputs} if inputs else {}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {format: group}}
    if format in _OF_EVERY_LINEAR:
        group["targets"], config["ignore"] = ["Linear"], list(_KEPT_FROM_4_BITS)
    return config


def covers_only_experts(format: str) -> bool:
    return _ALIASES.get(format.lower(), format.lower()) in _OF_EXPERTS


def _mixed_precision(layers: int) -> dict[str, Any]:
    algorithms: dict[str, dict[str, Any]] = {
        **{module: {"quant_algo": "FP8"} for module in _MIXERS},
        **{module: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for module in _MLPS},
    }
    listed = {f"model.layers.{n}.{module}": entry for n in range(layers) for module, entry in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
