"""Which scheme a checkpoint's `quantization_config` gives each module, by the rules of the library that wrote it.

    quantization = read_quantization(config)
    quantization.scheme_of("model.layers.3.mlp.experts.0.up_proj").weight_format()

Everything in tilestep that reads such a config does so through this package.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tilestep.formats.schemes import compressed_tensors, gptq, modelopt, plain, quark
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Scheme
from tilestep.formats.schemes.section import Section

__all__ = ["METHODS", "UNQUANTIZED", "Quantization", "Scheme", "read_quantization"]

# Each library's reader, with the spellings of its `quant_method` that vLLM or transformers accept.
_READERS: dict[Callable[[Section], Quantization], tuple[str, ...]] = {
    plain.read_fp8: ("fp8", "deepseek_v4_fp8", "mxfp8"),
    compressed_tensors.read_compressed_tensors: ("compressed_tensors",),
    gptq.read_gptq: ("gptq", "auto_gptq", "gptq_marlin"),
    gptq.read_awq: ("awq", "auto_awq", "awq_marlin"),
    gptq.read_either: ("moe_wna16",),
    gptq.read_auto_round: ("auto_round", "intel/auto_round", "inc"),
    modelopt.read_modelopt: ("modelopt", "modelopt_fp4", "modelopt_int8", "modelopt_mixed", "modelopt_mxfp8"),
    quark.read_quark: ("quark",),
    plain.read_mxfp4: ("mxfp4", "gpt_oss_mxfp4"),
    plain.read_w4afp8: ("w4afp8",),
    plain.read_fbgemm_fp8: ("fbgemm_fp8",),
    plain.read_bitsandbytes: ("bitsandbytes", "bitsandbytes_8bit"),
    plain.read_online: (
        *("online", "experts_int8", "int8_per_channel_weight_only", "nvfp4_per_token", "nvfp4_weight_only"),
        *("fp8_per_tensor", "fp8_per_block", "fp8_per_channel"),
    ),
}
METHODS = {name: reader for reader, names in _READERS.items() for name in names}
_SERVED = "fp8, compressed-tensors, gptq, awq, auto-round, modelopt, quark, mxfp4, w4afp8, fbgemm_fp8 and their aliases"
# Keys which say that the activations are transformed before they meet the weights.
_ROTATION = re.compile(r"transform_config|spinquant_config|.*(rotation|hadamard).*")


def read_quantization(config: Any, model: Mapping[str, Any] | None = None) -> Quantization:
    """From config.json's entry, a quantiser's own file, or one of transformers' objects.

    `model` is the rest of config.json, where DeepSeek keeps `expert_dtype`. A malformed config or an unknown method
    raises Unsupported here. A scheme that we do not serve raises only for the modules that have it.
    """
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(f"quantization_config must be a dict or None, got {type(config).__name__}")
    if not config:
        return Quantization(Scheme())
    own = config.get("quantization") or config
    if isinstance(own, Mapping) and own.get("quant_algo", "") is None and own.get("kv_cache_quant_algo"):
        return Quantization(UNQUANTIZED, method="modelopt")  # ModelOpt has quantised the KV cache alone.
    section = Section(config)
    # ModelOpt's hf_quant_config.json nests its keys, as did compressed-tensors' first releases.
    for nest in ("quantization", "quantization_config"):
        section = Section({**section.values, **section.section(nest).values})
    if model and model.get("expert_dtype") is not None:
        section |= Section({"expert_dtype": model["expert_dtype"]})
    method = _method(section)
    for key, value in section.values.items():
        if _ROTATION.fullmatch(str(key)) and value:
            section.refuse(key, "checkpoints without rotations")
    return METHODS[method](section)._replace(method=method)


def _method(config: Section) -> str:
    method = config.word("quant_method").replace("-", "_")
    if "quant_algo" in config and (method in ("", "nvfp4") or method.startswith("modelopt")):
        # A DeepSeek checkpoint whose experts ModelOpt has converted is still FP8 elsewhere.
        return "fp8" if "moe_quant_algo" in config else "modelopt"
    if not method and "load_in_8bit" in config:
        return "bitsandbytes"
    return method if method in METHODS else config.refuse("quant_method", _SERVED)
