"""The model that is served: a checkpoint as it is, or a folder that describes one with random weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, expanded
from tilestep.harness.models.config import Config, check_hub_name
from tilestep.harness.models.experts import has_experts
from tilestep.harness.models.mixers import layer_count
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.models.schemes import covers_only_experts, quantization_config
from tilestep.harness.serving.shard import one_rank

FORMATS = ("bf16", "fp8_block", "int4", "int8", "nvfp4", "all_int4", "all_nvfp4", "mixed")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
# vLLM refuses a prompt that has more characters than its token limit times the longest token's length. This long token
# raises that bound, so that the spaces between our short ones fit.
_UNKNOWN = "unknown-token"


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any] | None = None  # Of a model with random weights. A checkpoint has its own.
    ranks: int = 1  # The config describes one rank of so many.

    @classmethod
    def find(cls, name: str, layers: int | None = None, format: str | None = None, ranks: int | None = None) -> "Model":
        """Find a model. A folder with weights or a hub name is a checkpoint; a config or preset gets random weights."""
        path = expanded(name)
        if path.is_file() and path.suffix in _WEIGHT_SUFFIXES:
            raise FileError(f"{path} is one file of a checkpoint; pass its folder")
        if name and path.exists():
            is_checkpoint = path.is_dir() and any(file.suffix in _WEIGHT_SUFFIXES for file in path.iterdir())
            name = str(path)
        elif name.lower() in PRESETS:
            is_checkpoint, name = False, name.lower()
        else:
            check_hub_name("the model", name)
            is_checkpoint = True
        if not is_checkpoint:
            return cls(name, _random_config(Config.find(name), layers, format, ranks or 1), ranks or 1)
        if (layers, format, ranks) != (None, None, None):
            raise ValueError(
                f"--layers, --format and --rank-of shape a random model, and {name} has weights; pass its config.json"
            )
        return cls(name)

    def describe(self) -> str:
        if self.config is None:
            return self.name
        layers = layer_count(Config(self.name, self.config))
        share = f", one rank of {self.ranks}" * (self.ranks > 1)
        return f"{self.name}{share}, {layers} layers of random {_format_of(self.config)} weights"

    def server_arguments(self, scratch: Path, max_tokens: int, tokenizer_flag: str = "--tokenizer") -> list[str]:
        """What a server takes to load it. A random model's files are written to `scratch`."""
        if self.config is None:
            return [self.name]
        model, tokenizer = scratch / "model", scratch / "tokenizer"
        model.mkdir()
        positions = max(self.config.get("max_position_embeddings") or 0, max_tokens)
        (model / "config.json").write_text(json.dumps({**self.config, "max_position_embeddings": positions}))
        write_tokenizer(tokenizer, self.config["vocab_size"])
        return [str(model), tokenizer_flag, str(tokenizer), "--load-format", "dummy"]


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """One word for each token, so that a prompt has the same length as text and as ids.

    It needs a folder of its own. Beside the model's config, transformers would rebuild it as that family's tokenizer.
    """
    tokenizers = import_extra("tokenizers")
    words = {f"t{token}" if token else _UNKNOWN: token for token in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    # With no config here, vLLM would log errors and wait to try again. This family keeps a tokenizer as it is.
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt_neox"}))


def _random_config(config: Config, layers: int | None, format: str | None, ranks: int) -> dict[str, Any]:
    """The language model alone, cut to its first `layers`."""
    values, depth = dict(config.values), layer_count(config)
    if layers is not None and layers > depth:
        raise ValueError(f"--layers is {layers}, and {config.source} has {depth}")
    layers = layers or depth
    for key, value in values.items():
        if key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
            values[key] = layers
        elif isinstance(value, list | str) and len(value) == depth and re.search("layer|pattern", key):
            values[key] = value[:layers]
    # A head that is tied to the embeddings would only ever predict the token that it was given.
    values.update(vocab_size=config.number("vocab_size"), tie_word_embeddings=False)
    if ranks > 1:
        values.update(one_rank(config, ranks))
    if not config.has("architectures"):
        classes = import_extra("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        values["architectures"] = [classes.get(config.family) or config.missing("architectures")]
    if format is not None or not config.has("dtype", "torch_dtype"):
        values.update(dtype="bfloat16", torch_dtype="bfloat16")
    if format is not None:
        values["quantization_config"] = quantization_config(format, layers, FORMATS)
        if covers_only_experts(format) and not has_experts(config):
            raise ValueError(f"--format {format} covers only experts, and {config.source} has none; try all_int4")
    if not values.get("quantization_config"):
        values.pop("quantization_config", None)
    # A multimodal checkpoint names its unquantised modules by their place in the whole model.
    return json.loads(json.dumps(values).replace("model.language_model.", "model."))


def _format_of(config: dict[str, Any]) -> str:
    if not isinstance(scheme := config.get("quantization_config"), dict):
        return str(config.get("dtype") or config.get("torch_dtype")).replace("bfloat16", "bf16")
    if scheme.get("quant_method") == "fp8" and scheme.get("weight_block_size"):
        return "fp8_block"
    if scheme.get("quant_algo") == "MIXED_PRECISION":
        return "mixed"
    return next((name for name in FORMATS if name in scheme.get("config_groups", ())), str(scheme.get("quant_method")))
