"""A real model as it is, and patched with our conv and quantised experts."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilestep._runtime.target import choose_backend
from tilestep.harness.compare.checkpoint import load_model
from tilestep.harness.families.moe.layer_file import Layer
from tilestep.harness.measure.machine import Machine
from tilestep.integrations.transformers import Patch, patch

_WINDOW = 2048  # Tokens scored in one pass.


@dataclass
class Scores:
    perplexity: float
    predictions: Tensor
    generated: str
    weight_bytes: int
    scored_per_second: float
    generated_per_second: float


@dataclass
class ModelScores:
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
    name: str,
    format: str,
    text: str,
    prompt: str,
    new_tokens: int,
    max_tokens: int,
    machine: Machine,
    step: Callable[[str], None],
) -> ModelScores:
    """Score the model as it is and patched. `step` is called as each of the four stages starts."""
    step("loading the model")
    model, tokenizer, unused = load_model(name, machine.device)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, :max_tokens].to(machine.device)
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} token; scoring needs at least 2")
    trial = _Trial(model, tokenizer, tokens, _encode_prompt(tokenizer, prompt).to(machine.device), new_tokens)
    known = model.get_input_embeddings().num_embeddings
    if (highest := int(torch.cat([tokens, trial.prompt[0]]).max())) >= known:
        raise ValueError(f"cannot use the model {name}: its tokenizer gives token {highest}, but it has only {known}")
    step("running the stock model")
    stock = trial.run("the stock model")
    step("quantising the experts")
    handle = _quantize(model, format, machine)
    step("running with tilestep")
    layers = [layer for layer, operator in handle.replaced.items() if operator == "moe"]
    layer_name = layers[len(layers) // 2]
    middle = model.get_submodule(layer_name)
    seen: list[list[Any]] = []
    with middle.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append([*args, *kwargs.values()]), with_kwargs=True
    ):
        ours = trial.run(f"the model with tilestep's {format} experts")
    x, ids, factors = max(seen, key=lambda inputs: len(inputs[0]))
    weights, activation = middle.tilestep.weights(middle), middle.tilestep.stock.activation
    layer = Layer(f"{Path(name).name} {layer_name}", weights, x, ids, factors, activation)
    return ModelScores(model.dtype, stock, ours, handle, layer, unused)


def _quantize(model: Any, format: str, machine: Machine) -> Patch:
    """Patch the model, on the host if the card lacks room for the new experts beside the float ones."""
    backend = None if machine.backend == choose_backend(None, machine.device) else machine.backend
    with suppress(torch.OutOfMemoryError):
        return patch(model, format, backend=backend)
    handle = patch(model.cpu(), format, backend=backend)
    model.to(machine.device)
    return handle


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
    def run(self, who: str) -> Scores:
        """Score and generate. A NaN raises, since its argmax would pass for a token on which broken models agree."""
        if self.tokens.is_cuda:  # Compilation and the libraries' start-up are not the model's speed.
            self._score()
            self._generate(2)
        start = time.perf_counter()
        loss, predictions = self._score()
        scoring = time.perf_counter() - start
        if math.isnan(loss):
            raise ValueError(f"{who} gives NaN log probabilities for the text, so there is nothing to compare")
        generated, speed, has_nan = self._generate(self.new_tokens)
        if has_nan:
            raise ValueError(f"{who} gives NaN log probabilities as it generates, so there is nothing to compare")
        tensors = [*self.model.parameters(), *self.model.buffers()]
        size = sum(tensor.nbytes for tensor in tensors)
        perplexity = torch.tensor(loss, dtype=torch.float64).exp().item()  # math.exp would raise for a huge loss.
        return Scores(perplexity, predictions, generated, size, len(predictions) / scoring, speed)

    def _score(self) -> tuple[float, Tensor]:
        """The mean loss of the text's tokens after the first, and the model's own choice for each."""
        loss, predictions = 0.0, []
        window = min(_WINDOW, getattr(self.model.config, "max_position_embeddings", _WINDOW))
        for inputs, targets in zip(self.tokens[:-1].split(window), self.tokens[1:].split(window), strict=True):
            logits = self.model(inputs[None], use_cache=False).logits[0].float()
            loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            predictions.append(logits.argmax(1).cpu())
        return loss / (len(self.tokens) - 1), torch.cat(predictions)

    def _generate(self, count: int) -> tuple[str, float, bool]:
        """Greedy text, its tokens a second after the first, and whether any log probability was NaN."""
        ticks: list[float] = []  # When the streamer got the prompt, and then each token.
        clock = SimpleNamespace(put=lambda tokens: ticks.append(time.perf_counter()), end=lambda: None)
        mask = torch.ones_like(self.prompt)
        # Whatever generation_config.json says.
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
        out = self.model.generate(
            self.prompt, attention_mask=mask, max_new_tokens=count, streamer=clock, output_logits=True, **greedy
        )
        speed = (len(ticks) - 2) / (ticks[-1] - ticks[1]) if len(ticks) > 2 else math.nan
        text = self.tokenizer.decode(out.sequences[0, self.prompt.shape[1] :], skip_special_tokens=True)
        return text, speed, any(logits.log_softmax(-1).isnan().any() for logits in out.logits)
