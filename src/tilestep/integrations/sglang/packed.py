"""Reading 4-bit experts as SGLang has loaded them, before it lays them out for Marlin."""

from collections.abc import Mapping
from typing import Any

from tilestep._core.checks import Unsupported
from tilestep.integrations.sglang import obstacles, symbols
from tilestep.integrations.sglang.formats import method_of
from tilestep.moe.weights import ExpertWeights

KINDS = (symbols.GPTQ, symbols.AWQ, symbols.COMPRESSED_INT4, symbols.COMPRESSED_NVFP4, symbols.MODELOPT_NVFP4)


def read(layer: Any, count: int) -> ExpertWeights:
    """A copy of the first `count` experts, in our layout. They are cut back into a checkpoint's tensors for that."""
    config, parts = _scheme(method_of(layer))
    tensors: dict[str, Any] = {}
    for part, name in parts.items():
        for expert in range(count):
            w13, w2 = (getattr(layer, f"{stack}_{name}").data[expert] for stack in ("w13", "w2"))
            pieces = zip(("gate", "up", "down"), (*w13.chunk(2, -1 if config else 0), w2), strict=True)
            tensors |= {f"{expert}.{projection}_proj.{part}": piece for projection, piece in pieces}
    try:
        return ExpertWeights.from_checkpoint(tensors, config)
    except ValueError as error:
        raise Unsupported(f"its 4-bit experts cannot be read ({error})") from error


def _scheme(method: Any) -> tuple[Mapping[str, Any] | None, dict[str, str]]:
    """The config of such a checkpoint, which NVFP4 needs none of, and SGLang's name for each of its tensors."""
    if symbols.MODELOPT_NVFP4.is_class_of(method):
        return None, {name: name for name in ("weight", "weight_scale", "weight_scale_2")}
    if symbols.COMPRESSED_NVFP4.is_class_of(method):
        return None, {name: name for name in ("weight_packed", "weight_scale", "weight_global_scale")}
    given, parts = method.quant_config, {"qweight": "qweight", "scales": "scales"}
    if symbols.AWQ.is_class_of(method):
        config = {"quant_method": "awq", "bits": 4, "group_size": given.group_size, "zero_point": given.zero_point}
        return config, {**parts, "qzeros": "qzeros"}
    if symbols.GPTQ.is_class_of(method):
        bits, size, is_plain = given.weight_bits, given.group_size, given.is_sym and not given.desc_act
    else:  # SGLang transposes compressed-tensors' words as it loads them, which makes them GPTQ's.
        bits, size, is_plain = method.num_bits, method.group_size, method.sym and method.actorder in (None, "static")
        parts = {"qweight": "weight_packed", "scales": "weight_scale"}
    if bits != 4 or size < 0 or not is_plain:
        raise Unsupported(obstacles.OTHER_INT4)
    return {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": True}, parts
