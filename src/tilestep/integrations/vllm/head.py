"""The `head` part: a step whose requests are all greedy or have a top-k gets its logits from a `ScreenedHead`.

vLLM's own sampler then picks from those, and no logit that it could pick differs from the exact head's.

A trainer may write to the head in ways that nothing tells us of. So we also quantise it again for the first request
after a pause, and every second while requests run.
"""

import logging
import time
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.head import Head
from tilestep.integrations.common.layers import HeadLayer
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.common.policy import MAX_SCREENED_LOGITS
from tilestep.integrations.vllm import describe, reasons, sampling, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.linear.screen.head import MAX_TOP_K

_HEADS, _CALLS = "screened_heads", "screened_logits"
_NOT_TOP_K = f"a request needs more than its {MAX_TOP_K} best logits, or the step more than {MAX_SCREENED_LOGITS}"
_FRESH_SECONDS = 1.0  # Quantising takes under a millisecond.


class _Served:
    """What the runner and its model's state share."""

    def __init__(self, head: Head, module: Any) -> None:
        self.head, self._module, self.is_stale, self._refreshed = head, module, True, 0.0
        self.top_k: int | None = None  # While the runner samples a step that we serve.
        self.is_greedy = False  # Likewise, while it samples a step in which each token is the best logit's.

    def before_step(self, scheduled: Any) -> None:
        """A step of new requests alone takes vLLM's head, so that no first token waits for our copy."""
        if not scheduled.scheduled_cached_reqs.req_ids:
            self.is_stale |= bool(scheduled.scheduled_new_reqs)
        elif self.is_stale or time.monotonic() - self._refreshed > _FRESH_SECONDS:
            with torch.inference_mode():
                self.head.refresh(_weight_of(self._module))
            self.is_stale, self._refreshed = False, time.monotonic()


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(_HEADS, _CALLS)


def take_over(worker: Any, settings: Settings) -> None:
    runner = worker.model_runner

    @torch.inference_mode()
    def take() -> None:
        obstacle = _obstacle(runner)
        module: Any = None if obstacle else _heads_of(runner)[0]
        layer = HeadLayer(obstacle=obstacle) if obstacle else _describe(runner, module)
        policy = describe.policy("head", settings, None if obstacle else runner.device)
        policy.require(layer)
        head = Head(_weight_of(module), layer, policy)
        head.prove(runner.model_state.compute_sample_logits)
        served = runner.model_state._tilestep_head = _Served(head, module)
        _watch_loading(runner.model, served)
        _sample_greedy_steps(runner.sampler, served, module.weight.new_zeros(1, module.org_vocab_size))
        runner.__class__ = _runner_class(runner.__class__)
        runner.model_state.__class__ = _state_class(runner.model_state.__class__)

    tally.attempt(_HEADS, take, logging.INFO)


def _describe(runner: Any, head: Any) -> HeadLayer:
    vocabulary, hidden_size = _weight_of(head).shape
    is_hybrid = isinstance(runner.model_state, symbols.HYBRID_STATE.get())
    return HeadLayer(hidden_size=hidden_size, vocabulary=vocabulary, is_hybrid=is_hybrid)


def _heads_of(runner: Any) -> list[Any]:
    return list(dict.fromkeys(module.lm_head for module in runner.model.modules() if hasattr(module, "lm_head")))


def _weight_of(head: Any) -> Tensor:
    """The rows that pad the vocabulary have no logits."""
    return head.weight[: head.org_vocab_size]


def _obstacle(runner: Any) -> str | None:
    if not isinstance(runner, symbols.MODEL_RUNNER.get()) or not symbols.SAMPLER.is_class_of(runner.sampler):
        return reasons.OTHER_RUNNER
    engine, heads = runner.vllm_config, _heads_of(runner)
    if len(heads) != 1 or not isinstance(heads[0], symbols.EMBEDDING.get()):
        return reasons.OTHER_HEAD
    weight = getattr(heads[0], "weight", None)
    if weight is None or weight.dim() != 2 or not weight.numel() or weight.dtype != runner.model_config.dtype:
        return reasons.OTHER_HEAD
    if heads[0].tp_size > 1:
        return reasons.SPLIT_HEAD
    if engine.lora_config is not None:
        return reasons.LORA
    if runner.model_config.enable_sleep_mode:
        return "our copy of the head would stay on the card while the engine sleeps"
    if engine.speculative_config and engine.speculative_config.rejection_sample_method not in ("standard", "synthetic"):
        return "the drafts are verified by a rule that may read any logit"
    return None


def _watch_loading(model: Any, served: _Served) -> None:
    """A trainer's worker extension may load weights itself, without telling the runner."""
    stock = model.load_weights

    @wraps(stock)
    def load_weights(*given: Any, **named: Any) -> Any:
        served.is_stale = True
        return stock(*given, **named)

    model.load_weights = load_weights


def _sample_greedy_steps(sampler: Any, served: _Served, like: Tensor) -> None:
    """vLLM's kernel for a draw takes ten times as long as the argmax that it keeps for its drafters."""
    stock, argmax = sampler.sample, symbols.GREEDY_ARGMAX.get()
    argmax(like)  # That compiles it.

    @wraps(stock)
    def sample(logits: Tensor, *given: Any, **named: Any) -> tuple[Tensor, Tensor]:
        return (argmax(logits), logits) if served.is_greedy else stock(logits, *given, **named)

    sampler.sample = sample


@cache
def _runner_class(stock: Any) -> type:
    def on_target_weights_replaced(self: Any) -> None:
        self.model_state._tilestep_head.is_stale = True
        stock.on_target_weights_replaced(self)

    @wraps(stock.execute_model)
    def execute_model(self: Any, scheduler_output: Any, *given: Any, **named: Any) -> Any:
        self.model_state._tilestep_head.before_step(scheduler_output)  # No graph ever stands for this.
        return stock.execute_model(self, scheduler_output, *given, **named)

    def sample(self: Any, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        served = self.model_state._tilestep_head
        rows, tokens = input_batch.idx_mapping_np, len(input_batch.logits_indices)
        needed = None if grammar_output is not None else sampling.best_logits_needed(self, rows)
        if not served.is_stale and served.head.serves(tokens):
            if needed is not None and needed <= min(MAX_TOP_K, MAX_SCREENED_LOGITS // max(tokens, 1)):
                served.top_k = needed
            else:
                tally.hand_back(_CALLS, _NOT_TOP_K, logging.INFO)
        served.is_greedy = needed is not None and not input_batch.num_draft_tokens and sampling.is_greedy(self, rows)
        try:
            return stock.sample(self, hidden_states, input_batch, grammar_output)
        finally:
            served.top_k, served.is_greedy = None, False

    return same_name_subclass(
        stock, {each.__name__: each for each in (on_target_weights_replaced, execute_model, sample)}
    )


@cache
def _state_class(stock: Any) -> type:
    def compute_sample_logits(self: Any, hidden_states: Tensor) -> Tensor:
        served = self._tilestep_head
        logits = served.top_k and tally.attempt(_CALLS, lambda: served.head.run(hidden_states, served.top_k))
        return stock.compute_sample_logits(self, hidden_states) if logits is None else logits

    return same_name_subclass(stock, {"compute_sample_logits": compute_sample_logits})
