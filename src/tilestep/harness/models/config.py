"""Finding and reading a Hugging Face config.json. None of the model's own code runs."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, expanded, parse_json
from tilestep.harness.models.presets import PRESETS

_FILE = "config.json"
_MOST_BYTES = 2**24
_LARGEST = 2**20
# What a multimodal model says only once, and where it keeps its language model.
_INHERITED = ("model_type", "quantization_config", "compression_config", "expert_dtype", "dtype", "torch_dtype")
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_PER_LAYER = ("layer_types", "mlp_layer_types")
_SIZE = re.compile(r"size|_dim|num_|^n_|top_?k")
# Some quantisers write their scheme to a file of its own beside the config, and leave out their name.
_SCHEME_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# Engines go by the architecture, so a published `model_type` may be a name that nothing knows.
_BY_ARCHITECTURE = {
    family.replace("_", "") + "forcausallm": family
    for family in (
        *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen2_moe", "qwen3_moe", "qwen3_next"),
        *("mixtral", "olmoe", "granitemoe", "granitemoehybrid", "gpt_oss", "glm4_moe", "nemotron_h", "kimi_linear"),
        *("jamba", "lfm2_moe", "minimax_m2", "phimoe"),
    )
} | {"qwen3_5moeforcausallm": "qwen3_5_moe_text"}


@dataclass(frozen=True)
class Config:
    """A language model's keys. A null counts as missing, and every error names the source and the key."""

    source: str
    values: dict[str, Any]
    nested: bool = False  # Whether the language model is a part of a multimodal one.

    @classmethod
    def find(cls, name: str, argument: str = "--model") -> "Config":
        """Read the config that `name` means: a file or a folder, else a preset, else a model on the hub."""
        if name and os.path.lexists(path := expanded(name)):
            path = path / _FILE if path.is_dir() else path
            return cls._read(path, str(path), partial(_beside, path))
        for key, preset in PRESETS.items():
            if name.lower() in (key, preset.hub_name.lower()):
                return cls(preset.hub_name, preset.config)
        check_hub_name(argument, name)
        return cls._read(_from_hub(name, _FILE), name, partial(_from_hub, name))

    @classmethod
    def _read(cls, path: Path, source: str, find_file: Callable[[str], Path | None]) -> "Config":
        values = _json_object(path, source, f"model's {_FILE}")
        nested = False
        for nest in _NESTS:
            if isinstance(inner := values.get(nest), dict):
                nested = True
                # Engines read the outer scheme first. A model that was quantised again may keep its old one inside.
                if values.get("quantization_config"):
                    inner = inner | {"quantization_config": values["quantization_config"]}
                values = inner | {key: values[key] for key in _INHERITED if key in values and inner.get(key) is None}
        # transformers refuses a size of 2048.0.
        values |= {k: int(v) for k, v in values.items() if type(v) is float and v.is_integer() and _SIZE.search(k)}
        if values.get("quantization_config") is None:
            values["quantization_config"] = values.pop("compression_config", None) or _scheme_from_file(find_file)
        values |= _family_by_architecture(values)
        return cls(source, values | _implied(values), nested)

    @property
    def family(self) -> str:
        key, value = self._first("model_type")
        return value if isinstance(value, str) else self.refuse(key, "a name")

    def has(self, *keys: str) -> bool:
        return any(self.values.get(key) is not None for key in keys)

    def section(self, key: str) -> "Config":
        """A nested object's keys."""
        if not isinstance(values := self._first(key)[1], dict):
            self.refuse(key, "an object")
        return Config(f'"{key}" in {self.source}', values)

    def number(self, *keys: str, default: int | None = None, least: int = 1, most: int = _LARGEST) -> int:
        """The first of `keys` that is there."""
        if default is not None and not self.has(*keys):
            return default
        key, value = self._first(*keys)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def indices(self, key: str) -> set[int]:
        """A list of layers, which is empty if it is missing."""
        value = self.values[key] if self.has(key) else []
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            self.refuse(key, "a list of layer numbers")
        return set(value)

    def per_layer(self, count: int, *keys: str) -> list[Any]:
        key, value = self._first(*keys)
        if not isinstance(value, list | str) or len(value) != count:
            self.refuse(key, f"an entry for each of the {count} layers")
        return list(value)

    def refuse(self, key: str, expected: str) -> NoReturn:
        given = json.dumps(self.values[key])
        raise FileError(f'{self.source} has "{key}": {given[:60]}{"..." * (len(given) > 60)}; expected {expected}')

    def missing(self, *keys: str) -> NoReturn:
        raise FileError(f"{self.source} has no " + " or ".join(f'"{key}"' for key in keys))

    def _first(self, *keys: str) -> tuple[str, Any]:
        return next(((key, self.values[key]) for key in keys if self.has(key)), None) or self.missing(*keys)


def check_hub_name(argument: str, name: str) -> None:
    """Refuse a model that is neither a path nor a preset, unless it could be on the hub."""
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileError(
            f"{argument} is {name!r}, and there is no such file or folder; "
            f"expected one, or an owner/name on the Hugging Face hub, or one of {', '.join(PRESETS)}"
        )


def _json_object(path: Path, source: str, kind: str) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise FileError(f"{source} is too large to be a {kind}")
    if not isinstance(values := parse_json(path, source), dict):
        raise FileError(f"{source} is not a {kind}: it holds no JSON object")
    return values


def _beside(config: Path, file: str) -> Path | None:
    """Find `file` in the model's folder. A config that is not called config.json is taken to have no folder."""
    return config.with_name(file) if config.name == _FILE and config.with_name(file).exists() else None


def _from_hub(model: str, file: str) -> Any:
    """The file's path, or None if it is one that a model may lack."""
    hub = import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, file))
    except Exception as error:  # The hub and its HTTP client each have errors of their own.
        if file != _FILE and isinstance(error, hub.errors.EntryNotFoundError):
            return None
        raise FileError(f"{model} is no folder here, and the hub did not give its {file}: {error}") from error


def _scheme_from_file(find_file: Callable[[str], Path | None]) -> dict[str, Any] | None:
    for file, method in _SCHEME_FILES.items():
        if path := find_file(file):
            return {"quant_method": method} | _json_object(path, str(path), "quantisation config")
    return None


def _family_by_architecture(values: dict[str, Any]) -> dict[str, Any]:
    """The `model_type` of the config's architecture, unless its own is a form of that or is known to transformers."""
    architectures, own = values.get("architectures"), str(values.get("model_type"))
    family = isinstance(architectures, list) and architectures and _BY_ARCHITECTURE.get(str(architectures[0]).lower())
    if not family or own.startswith(family) or own in _BY_ARCHITECTURE.values():
        return {}
    with contextlib.suppress(Exception):  # It may not be installed.
        if own in import_extra("transformers").CONFIG_MAPPING:
            return {}
    return {"model_type": family}


def _implied(values: dict[str, Any]) -> dict[str, Any]:
    """The usual names of a family's own keys, and each layer's kind, as transformers' config class reads them.

    Its default sizes are left out, since they belong to one model of the family.
    """
    try:
        config = import_extra("transformers").CONFIG_MAPPING[values["model_type"]](**copy.deepcopy(values))
    except Exception:  # It is not installed, lacks the family or refuses a value. We then name what is wrong.
        return {}
    renamed = {usual: values[own] for own, usual in config.attribute_map.items() if own in values}
    kinds = {key: value for key, value in vars(config).items() if key in _PER_LAYER and isinstance(value, list)}
    return {key: value for key, value in (renamed | kinds).items() if values.get(key) is None}
