"""Never computing a layer's experts less exactly than vLLM would, or otherwise than their checkpoint says."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilestep.formats.base import WeightFormat
from tilestep.formats.int4 import Int4
from tilestep.formats.schemes import Quantization, read_quantization
from tilestep.formats.schemes import Scheme as ModuleScheme
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.schemes import Scheme
from tilestep.integrations.vllm.settings import Settings

_WEIGHT_ONLY_FP8_KERNELS = ("CPU", "HUMMING", "MARLIN")
# vLLM renames a checkpoint's modules, so a rule may know an expert under any of these roots and projections' names.
_ROOTS = ("model.language_model.", "language_model.model.", "model.")
_PROJECTIONS = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
_W8A16 = "the layer is W8A16; TILESTEP_VLLM_FORCE_W8A8=1 would run it as W8A8"


def against_vllm(method: Any, scheme: Scheme, format: WeightFormat, settings: Settings) -> str | None:
    """Where vLLM keeps the activations in 16 bits, for the checkpoint's sake or the card's, we must not round them."""
    if format.name in ("fp8", "fp8_block"):
        weight_only = method.fp8_backend.name in _WEIGHT_ONLY_FP8_KERNELS
    else:  # On a CPU, vLLM's own int8 experts quantise the activations of a weight-only layer too.
        weight_only = scheme.weight_only and not symbols.PLATFORM.get().is_cpu()
    return _W8A16 if weight_only and not settings.force_w8a8 else None


def against_the_checkpoint(layer: Any, engine: Any, format: WeightFormat, settings: Settings) -> str | None:
    """vLLM picks one method for all of a layer's experts, and passes over some rules for single projections.

    So we also ask the checkpoint's config, by the rules of the library that wrote it.
    """
    if format.name == "float" or not (described := _quantization_config(engine.model_config)):
        return None
    try:
        quantization = read_quantization(described)
    except ValueError as error:
        return str(error)
    objections = {scheme: _objection(scheme, format, settings) for scheme in quantization.schemes()}
    if not any(objections.values()):  # This is usual, and spares matching thousands of names.
        return None
    schemes = _schemes_of_experts(quantization, layer.layer_name, layer.moe_config.num_experts)
    return next(filter(None, map(objections.get, schemes)), None)


def _quantization_config(model: Any) -> Any:
    configs = (model.hf_config, model.hf_text_config) if model else ()
    return next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)


def _objection(scheme: ModuleScheme, format: WeightFormat, settings: Settings) -> str | None:
    if scheme.weight_only and format.inputs and not settings.force_w8a8:
        return _W8A16
    if scheme.symmetric is False and isinstance(format, Int4) and not format.zero_points:
        return "the checkpoint gives these experts zero points, which vLLM does not load"
    return scheme.refusal or None


def _schemes_of_experts(quantization: Quantization, layer_name: str, experts: int) -> Iterator[ModuleScheme]:
    root = next((root for root in _ROOTS if layer_name.startswith(root)), None)
    prefixes = [layer_name] if root is None else [other + layer_name.removeprefix(root) for other in _ROOTS]
    for expert, projections in product(range(experts), _PROJECTIONS):
        names = [f"{prefix}.{expert}.{projection}" for prefix, projection in product(prefixes, projections)]
        named = [rule.scheme for rule in map(quantization.rule_of, names) if rule is not None and rule.by_name]
        yield from named or [quantization.scheme_of(names[0])]
