"""A real model as it is, and patched with our conv and W8A8 experts."""

import codecs
import json
import math
import time
import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilestep._core.files import FileError, read_bytes
from tilestep._core.target import choose_backend
from tilestep.harness.extras import import_extra
from tilestep.harness.layer_file import Layer
from tilestep.harness.machine import Machine
from tilestep.integrations.transformers import Patch, patch
from tilestep.integrations.transformers.handle import Tally
from tilestep.integrations.transformers.layout import is_experts_layer
from tilestep.integrations.transformers.survey import Survey

_WINDOW = 2048  # Tokens scored in one pass.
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
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: Path | None) -> str:
    """A user's text, or else our own sample. UTF-8, or UTF-16 or UTF-32 with a byte-order mark; any line endings."""
    if path is None:
        return resources.files("tilestep.harness").joinpath("sample.txt").read_text("utf-8")
    data = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise FileError(f"{path} is not {name} text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise FileError(f"{path} holds NUL characters, so it is binary or UTF-16 with no mark; save it as UTF-8")
    if not text.strip():
        raise FileError(f"{path} holds no text")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").rstrip()


@dataclass
class Scores:
    perplexity: float
    predictions: Tensor
    generated: str
    weight_bytes: int
    scored_per_second: float
    generated_per_second: float


@dataclass
class Comparison:
    dtype: torch.dtype
    stock: Scores
    ours: Scores
    patch: Patch
    layer: Layer
    unused: str

    @property
    def agreement(self) -> float:
        return (self.stock.predictions == self.ours.predictions).float().mean().item()


def compare(
    name: str, text: str, prompt: str, new_tokens: int, max_tokens: int, machine: Machine, step: Callable[[str], None]
) -> Comparison:
    """`step` is told of each of the four stages as it starts."""
    step("loading the model")
    model, tokenizer, unused = _load(name, machine.device)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, :max_tokens].to(machine.device)
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} token; scoring needs at least 2")
    trial = _Trial(model, tokenizer, tokens, _encode_prompt(tokenizer, prompt).to(machine.device), new_tokens)
    known = model.get_input_embeddings().num_embeddings
    if (highest := int(torch.cat([tokens, trial.prompt[0]]).max())) >= known:
        raise ValueError(f"cannot use the model {name}: its tokenizer gives token {highest}, but it has only {known}")
    step("running the stock model")
    stock = trial.run()
    step("quantising the experts")
    handle = _quantize(model, machine)
    step("running with tilestep")
    layers = [layer for layer, operator in handle.replaced.items() if operator == "moe"]
    layer_name = layers[len(layers) // 2]
    middle = model.get_submodule(layer_name)
    seen: list[list[Any]] = []
    with middle.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append([*args, *kwargs.values()]), with_kwargs=True
    ):
        ours = trial.run()
    x, ids, factors = max(seen, key=lambda inputs: len(inputs[0]))
    layer = Layer(f"{Path(name).name} {layer_name}", middle.tilestep.weights(middle), x, ids, factors)
    return Comparison(model.dtype, stock, ours, handle, layer, unused)


def _quantize(model: Any, machine: Machine) -> Patch:
    """A patch holds the int8 experts beside the float ones until it is done. The host may have room for that."""
    backend = None if machine.backend == choose_backend(None, machine.device) else machine.backend
    with suppress(torch.OutOfMemoryError):
        return patch(model, "w8a8", backend=backend)
    handle = patch(model.cpu(), "w8a8", backend=backend)
    model.to(machine.device)
    return handle


def _load(name: str, device: torch.device) -> tuple[Any, Any, str]:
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
    survey = Survey.of(model, Tally(), None)
    if not survey.experts:
        reason = next(
            why for layer, why in survey.declined.items() if is_experts_layer(layer, model.get_submodule(layer))
        )
        raise ValueError(f"cannot use the model {name}: its experts are of another kind ({reason})")
    return model.to(device).eval(), tokenizer, _some(loading["unexpected_keys"])


def _some(names: Collection[str]) -> str:
    return min(names, default="") + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _check_folder(folder: Path) -> None:
    """transformers seldom says which file it cannot parse, and passes over a damaged generation_config.json."""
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
    """Despite `use_safetensors`, transformers unpickles a file that a config, an index or an adapter names."""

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


def _encode_prompt(tokenizer: Any, prompt: str) -> Tensor:
    if not prompt.strip():
        raise ValueError("--prompt is empty")
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt").input_ids
    chat = [{"role": "user", "content": prompt}]
    try:
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"cannot use the model {tokenizer.name_or_path}: its chat template fails ({error})") from error
    return encoded.input_ids


@dataclass
class _Trial:
    model: Any
    tokenizer: Any
    tokens: Tensor
    prompt: Tensor
    new_tokens: int

    @torch.no_grad()
    def run(self) -> Scores:
        if self.tokens.is_cuda:  # Compilation and the libraries' start-up are not the model's speed.
            self._score()
            self._generate(2)
        start = time.perf_counter()
        loss, predictions = self._score()
        scoring = time.perf_counter() - start
        generated, speed = self._generate(self.new_tokens)
        tensors = [*self.model.parameters(), *self.model.buffers()]
        size = sum(tensor.nbytes for tensor in tensors)
        return Scores(math.exp(loss), predictions, generated, size, len(predictions) / scoring, speed)

    def _score(self) -> tuple[float, Tensor]:
        """The mean loss of the text's tokens after the first, and the model's own choice for each."""
        loss, predictions = 0.0, []
        window = min(_WINDOW, getattr(self.model.config, "max_position_embeddings", _WINDOW))
        for inputs, targets in zip(self.tokens[:-1].split(window), self.tokens[1:].split(window), strict=True):
            logits = self.model(inputs[None], use_cache=False).logits[0].float()
            loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            predictions.append(logits.argmax(1).cpu())
        return loss / (len(self.tokens) - 1), torch.cat(predictions)

    def _generate(self, count: int) -> tuple[str, float]:
        """Greedy text, and its tokens a second after the first."""
        clock = _Clock()
        mask = torch.ones_like(self.prompt)
        # Whatever generation_config.json says.
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        out = self.model.generate(self.prompt, attention_mask=mask, max_new_tokens=count, streamer=clock, **greedy)
        ticks = clock.ticks[1:]  # The first is the prompt.
        speed = (len(ticks) - 1) / (ticks[-1] - ticks[0]) if len(ticks) > 1 else math.nan
        return self.tokenizer.decode(out[0, self.prompt.shape[1] :], skip_special_tokens=True), speed


@dataclass
class _Clock:
    """A transformers streamer that notes when each token arrives."""

    ticks: list[float] = field(default_factory=list)

    def put(self, tokens: Tensor) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass
