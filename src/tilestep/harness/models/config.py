"""Finding and reading a Hugging Face config.json. None of the model's own code runs."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, expanded, parse_json
from tilestep.harness.models.presets import PRESETS

_FILE = "config.json"
_MOST_BYTES = 2**24
_LARGEST = 2**20
# What a multimodal model says only once, and where it keeps its language model.
_INHERITED = ("model_type", "quantization_config", "dtype", "torch_dtype")
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_PER_LAYER = ("layer_types", "mlp_layer_types")


@dataclass(frozen=True)
class Config:
    """A language model's keys. A null counts as missing, and every error names the source and the key."""

    source: str
    values: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> "Config":
        """A file or a folder, else a preset, else a name on the hub."""
        if name and os.path.lexists(path := expanded(name)):
            return cls.read(path / _FILE if path.is_dir() else path)
        for key, preset in PRESETS.items():
            if name.lower() in (key, preset.hub_name.lower()):
                return cls(preset.hub_name, preset.config)
        if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise FileError(
                f"--model is {name!r}, and there is no such file or folder; "
                f"expected one, or an owner/name on the Hugging Face hub, or one of {', '.join(PRESETS)}"
            )
        hub = import_extra("huggingface_hub")
        try:
            path = Path(hub.hf_hub_download(name, _FILE))
        except Exception as error:  # The hub and its HTTP client each have errors of their own.
            raise FileError(f"{name} is no folder here, and the hub did not give its {_FILE}: {error}") from error
        return cls.read(path, name)

    @classmethod
    def read(cls, path: Path, source: str | None = None) -> "Config":
        source = source or str(path)
        if path.is_file() and path.stat().st_size > _MOST_BYTES:
            raise FileError(f"{source} is too large to be a model's {_FILE}")
        values = parse_json(path, source)
        if not isinstance(values, dict):
            raise FileError(f"{source} is not a model's {_FILE}: it holds no JSON object")
        for nest in _NESTS:
            if isinstance(inner := values.get(nest), dict):
                values = {key: values[key] for key in _INHERITED if key in values} | inner
        return cls(source, values | _implied(values))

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
