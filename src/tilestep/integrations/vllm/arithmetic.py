"""Never computing a layer's experts less exactly than vLLM would, or otherwise than their checkpoint says."""

from typing import Any

from tilestep.formats.base import WeightFormat
from tilestep.formats.int4 import Int4
from tilestep.formats.schemes import read_quantization
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.schemes import Scheme
from tilestep.integrations.vllm.settings import Settings

_WEIGHT_ONLY_FP8_KERNELS = ("CPU", "HUMMING", "MARLIN")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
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
    described = engine.model_config and getattr(engine.model_config.hf_config, "quantization_config", None)
    if format.name == "float" or not described:
        return None
    try:
        quantization = read_quantization(described)
    except ValueError as error:
        return str(error)
    # vLLM turns these two words of a multimodal checkpoint's names around.
    prefix = layer.layer_name.replace("language_model.model.", "model.language_model.")
    for scheme in (quantization.scheme_of(f"{prefix}.0.{projection}") for projection in _PROJECTIONS):
        if scheme.refusal:
            return scheme.refusal
        if scheme.weight_only and format.inputs and not settings.force_w8a8:
            return _W8A16
        if scheme.symmetric is False and isinstance(format, Int4) and not format.zero_points:
            return "the checkpoint gives these experts zero points, which vLLM does not load"
    return None
