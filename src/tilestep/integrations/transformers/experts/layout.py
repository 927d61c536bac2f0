"""Telling whether an experts module computes what `fused_moe` does."""

from typing import Any, NamedTuple

from torch import nn

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.integrations.transformers.experts.activation import find_activation
from tilestep.integrations.transformers.experts.storage import StockParameters
from tilestep.integrations.transformers.swap import check_swappable
from tilestep.moe.activations import Activation
from tilestep.moe.router.router import MAX_TOP_K

_INTERFACE = "transformers.integrations.moe"
# transformers' own description of a layout. Any other flag that is set is a feature that we do not know.
_KNOWN = {"has_gate", "has_bias", "is_concatenated", "is_transposed"}
_REFUSED = {
    "has_post_expert_norm": "it normalises each expert's output",
    "_is_expert_parallel": "transformers has already spread it over ranks",
}
_FP8_SCALE = "_scale_inv"  # Despite its name, it multiplies the codes.
_STATIC_SCALE = "_activation_scale"  # It is not needed, since we work out each token's scale.


class ServedExperts(NamedTuple):
    parameters: StockParameters
    activation: Activation


def is_experts_layer(name: str, module: nn.Module) -> bool:
    """Whether it holds routed experts, in any form."""
    return hasattr(module, "is_concatenated") or name.rpartition(".")[2] == "experts" or _holds_a_bank(module)


def _holds_a_bank(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts") and any(p.dim() == 3 for p in module.parameters(recurse=False))


def read_experts(name: str, experts: Any) -> ServedExperts:
    """How the module stores its weights, and what it applies between them. Raises Unsupported if we cannot serve it."""
    if name.endswith(".base_layer") or hasattr(experts, "base_layer"):  # PEFT's name for what it wraps.
        raise Unsupported("it has an adapter; merge that into the model first")
    if getattr(type(experts).forward, "__globals__", {}).get("__name__") != _INTERFACE:
        raise Unsupported("it does not use transformers' experts interface")
    check_swappable(experts)
    if isinstance(top_k := getattr(experts.config, "num_experts_per_tok", None), int) and top_k > MAX_TOP_K:
        raise Unsupported(f"a token has {top_k} routes, and ours go up to {MAX_TOP_K}")
    parameters = _describe(experts)
    _check_tensors(experts, parameters)
    try:
        weights = parameters.of(experts)
    except Unsupported as error:
        raise Unsupported(f"its weights do not fit our layout: {error}") from error
    if weights.gated and weights.block_shape and weights.intermediate_size % weights.block_shape[0]:
        raise Unsupported("one of its FP8 blocks holds both gate and up rows")
    return ServedExperts(parameters, find_activation(experts, weights._matrix("w13")))


def _describe(experts: Any) -> StockParameters:
    flags = {name for name, value in vars(experts).items() if value is True}
    reasons = [reason for name, reason in _REFUSED.items() if name in flags]
    reasons += [f"it sets {name}" for name in sorted(flags - _KNOWN) if name.startswith(("has_", "is_"))]
    if reasons:
        raise Unsupported(reasons[0])
    gated, fp8 = "has_gate" in flags, hasattr(experts, f"down_proj{_FP8_SCALE}")
    projections = ("gate_up_proj" if gated else "up_proj", "down_proj")
    blocks = getattr(experts, "block_size", None) if fp8 else None
    return StockParameters(
        projections,
        scales=tuple(name + _FP8_SCALE for name in projections if fp8),
        biases=tuple(f"{name}_bias" for name in projections if "has_bias" in flags),
        block_shape=None if blocks is None else tuple(blocks),
        gated=gated,
        interleaved=gated and "is_concatenated" not in flags,
        transposed="is_transposed" in flags,
    )


def _check_tensors(experts: Any, parameters: StockParameters) -> None:
    kind, format = ("FP8", "fp8") if parameters.scales else ("floats", "float")
    tensors: list[Any] = [getattr(experts, name, None) for name in parameters.names]
    plain = all(type(tensor) is nn.Parameter and not tensor.is_meta for tensor in tensors)
    if not plain or any(codes.dtype not in FORMATS[format].code_dtypes for codes in tensors[:2]):
        raise Unsupported(f"its weights are not plain {kind} in memory")
    unused = {name + _STATIC_SCALE for name in parameters.projections if parameters.scales}
    if others := sorted(set(experts.state_dict()) - set(parameters.names) - unused):
        raise Unsupported(f"it also holds {others[0]}")
