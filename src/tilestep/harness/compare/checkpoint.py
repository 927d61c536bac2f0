"""Loading a transformers model with none of its own code, nothing unpickled, and no weight made up."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, read_bytes
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.experts.layout import is_experts_layer
from tilestep.integrations.transformers.survey import Survey

_JSON_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)


def load_model(name: str, device: torch.device) -> tuple[Any, Any, str]:
    """The model, its tokenizer, and the stored tensors that it has no place for."""
    transformers = import_extra("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        _check_folder(Path(name))
        # The structure first: a model that we cannot serve should not cost a download.
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if not any(is_experts_layer(*named) for named in outline.named_modules()):
            raise ValueError("it has no mixture-of-experts layers")
        _check_weights(name, config)
        tokenizer = _load_tokenizer(name)
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        # transformers fills these with random numbers.
        if missing := loading["missing_keys"]:
            raise ValueError(f"its weights lack {_some(missing)}, which config.json calls for")
        if resized := [key for key, *_ in loading["mismatched_keys"]]:
            raise ValueError(f"its weights and config.json disagree on the shape of {_some(resized)}")
    except Exception as error:  # The hub, the config, the tokenizer and the weights each have errors of their own.
        raise ValueError(f"cannot use the model {name}: {error}") from error
    survey = Survey.of(model, Tally("transformers"), None)
    if not survey.experts:
        reason = next(
            why for layer, why in survey.declined.items() if is_experts_layer(layer, model.get_submodule(layer))
        )
        raise ValueError(f"cannot use the model {name}: its experts are of another kind ({reason})")
    return model.to(device).eval(), tokenizer, _some(loading["unexpected_keys"])


def _some(names: Collection[str]) -> str:
    return min(names, default="") + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _check_folder(folder: Path) -> None:
    """Name any JSON file that is damaged. transformers seldom does, and passes over a bad generation_config.json."""
    if folder.is_file():
        raise ValueError("it is a file; expected the model's folder")
    if not folder.is_dir():
        return
    if not (folder / "config.json").exists():
        raise ValueError("the folder has no config.json")
    for path in (folder / file for file in _JSON_FILES if (folder / file).exists()):
        try:
            json.loads(read_bytes(path).decode())
        except (ValueError, RecursionError) as error:
            raise FileError(
                f"transformers needs {path.name} to be valid JSON, in UTF-8 with no byte-order mark ({error})"
            ) from error


def _load_tokenizer(name: str) -> Any:
    try:
        return import_extra("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"its tokenizer.json or other tokenizer files are missing or unusable: {error}") from error


def _check_weights(name: str, config: Any) -> None:
    """Refuse pickled weights. Despite `use_safetensors`, transformers loads any that a config or an index names."""

    def fetch(file: str) -> str | None:
        return import_extra("transformers.utils").cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    if fetch("adapter_config.json"):
        raise ValueError("it has an adapter_config.json; merge the adapter into its model first")
    named = getattr(config, "transformers_weights", None)
    choices = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
    if (first := next(filter(fetch, choices), None)) is None:
        raise ValueError(f"it has no {' or '.join(choices)}; only safetensors weights are read")
    files = [first]
    if first.endswith(".safetensors.index.json"):
        index = json.loads(read_bytes(Path(fetch(first) or first)))
        if not isinstance(index, dict) or not all(
            isinstance(index.get(key), dict) for key in ("metadata", "weight_map")
        ):
            raise ValueError(f'{first} is damaged: it needs a "metadata" and a "weight_map"')
        files = sorted(set(index["weight_map"].values()))
    safetensors = import_extra("safetensors")
    for file in files:
        if not file.endswith(".safetensors"):
            raise ValueError(f"its weights are in {file}; only safetensors weights are read")
        if Path(name).is_dir():  # The hub's client checks its own downloads.
            try:
                with safetensors.safe_open(Path(name, file), "pt"):
                    pass
            except (OSError, safetensors.SafetensorError) as error:
                raise FileError(f"cannot read {file} as a safetensors file: {error}") from error
