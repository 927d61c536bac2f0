"""What a checkpoint's `quantization_config` says that its tensors cannot."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from tilestep.formats import format_named
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.int4 import our_group_size

_METHODS = ("fp8", "compressed-tensors", "gptq", "awq", "mxfp4", "modelopt")


class Scheme(NamedTuple):
    method: str | None = None
    format: str | None = None  # The name of our format for its quantised layers, if it has just one.
    block_shape: Sequence[int] | None = None
    group_sizes: Sequence[int] = ()
    symmetric: bool | None = None
    zeros_less_one: bool = False  # GPTQ's first checkpoint format stores each zero point minus one.

    def weight_format(self) -> WeightFormat:
        if self.format is None or len(set(self.group_sizes)) > 1:
            raise ValueError("quantization_config does not give all its layers one format")
        sizes: Any = {"group_size": our_group_size(self.group_sizes[0])} if self.group_sizes else {}
        blocks = Fp8Block.of(self.block_shape or (128, 128), "the config's block size")
        return format_named(self.format, zero_points=int(not self.symmetric), **sizes, **vars(blocks))


def read_scheme(config: Any) -> Scheme:
    """From config.json's entry, or from one of transformers' objects. A scheme that we do not serve is an error."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(f"quantization_config must be a dict or None, got {type(config).__name__}")
    if not config:
        return Scheme()
    config = {**config, **(config.get("quantization") or {})}  # ModelOpt's hf_quant_config.json nests its keys.
    method = _word(config, "quant_method", "modelopt" if "quant_algo" in config else "").replace("_", "-")
    if method not in _METHODS:
        _refuse("quant_method", config.get("quant_method"), ", ".join(_METHODS))
    if method == "fp8":
        _require(config, "fmt", "e4m3")
        blocks = config.get("weight_block_size")
        return Scheme(method, "fp8_block" if blocks else "fp8", blocks)
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if method == "modelopt":
        return Scheme(method, _require(config, "quant_algo", "nvfp4", "w4a16_nvfp4", "fp8").removeprefix("w4a16_"))
    if method == "mxfp4":
        return Scheme(method, "mxfp4")
    _require(config, "bits" if "bits" in config else "w_bit", "4")
    size = config.get("group_size", config.get("q_group_size"))
    sizes = () if size is None else (_whole("group_size", size),)
    if method == "awq":
        _require(config, "version", "gemm")
        return Scheme(method, "int4", None, sizes, not _flag(config, "zero_point"))
    version = _require(config, "checkpoint_format" if "checkpoint_format" in config else "format", "gptq", "gptq_v2")
    return Scheme(method, "int4", None, sizes, _flag(config, "sym"), version == "gptq")


def _compressed_tensors(config: Mapping[str, Any]) -> Scheme:
    """Its groups may give different layers different formats, so what they do not share is left to the tensors."""
    _require(config.get("sparsity_config") or {}, "format", "dense", where="sparsity_config.")
    if config.get("transform_config"):
        _refuse("transform_config", "set", "checkpoints without rotations")
    groups = [
        group.get("weights") for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)
    ]
    found: list[Scheme] = []
    refused = None
    for weights in filter(None, groups):
        kind, blocks = _word(weights, "type", "int") + _word(weights, "num_bits", ""), weights.get("block_structure")
        format = {"int4": "int4", "int8": "int8", "float8": "fp8_block" if blocks else "fp8"}.get(kind)
        if format is None or (format != "int4" and weights.get("strategy") in ("group", "tensor_group")):
            refused = f"{kind} by {weights.get('strategy')}"
        elif format == "int4":
            size = _whole("group_size", weights.get("group_size") or -1)
            found.append(Scheme(None, format, None, (size,), _flag(weights, "symmetric")))
        else:
            found.append(Scheme(None, format, [*map(int, blocks.split("x"))] if isinstance(blocks, str) else blocks))
    if refused and not found:
        _refuse("compressed-tensors weights", refused, "int4, and int8 or FP8 by tensor, channel or block")
    return Scheme(
        "compressed-tensors",
        _shared([scheme.format for scheme in found]),
        next((scheme.block_shape for scheme in found if scheme.block_shape), None),
        [size for scheme in found for size in scheme.group_sizes],
        _shared([scheme.symmetric for scheme in found if scheme.format == "int4"]),
    )


def _shared(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


def _word(config: Mapping[str, Any], key: str, default: str) -> str:
    """A value in lower case, and 4.0 as "4". transformers' objects hold some as enums."""
    value = config.get(key)
    return default if value is None else str(getattr(value, "value", value)).strip().lower().removesuffix(".0")


def _flag(config: Mapping[str, Any], key: str) -> bool:
    """If it is missing, it counts as true."""
    return _require(config, key, "true", "false", "1", "0") in ("true", "1")


def _require(config: Mapping[str, Any], key: str, *served: str, where: str = "") -> str:
    """The key's value. If it is missing, it counts as the first that is served."""
    if (word := _word(config, key, served[0])) not in served:
        _refuse(where + key, config[key], ", ".join(served))
    return word


def _whole(key: str, value: Any) -> int:
    if type(value) not in (int, float) or value % 1:
        _refuse(key, value, "whole numbers")
    return int(value)


def _refuse(key: str, value: object, served: str) -> NoReturn:
    raise ValueError(f"quantization_config has the {key} {value!r}, which is not served; we serve {served}")
