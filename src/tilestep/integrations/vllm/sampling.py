"""What a batch's requests ask of vLLM's sampler, as far as the host knows it. `rows` are their rows of its states."""

from typing import Any

from tilestep.integrations.vllm import symbols


def needs_every_logit(runner: Any, rows: Any) -> bool:
    """Whether anything reads or changes the logits but the temperature, top-k, top-p, min-p and the draw itself."""
    sampler = runner.sampler
    if not symbols.SAMPLER.is_class_of(sampler) or runner.masked_token_ids is not None:
        return True
    if sampler.compute_nans or sampler.return_sampling_mask or sampler.trace_replay_state is not None:
        return True
    return sampler.get_logprobs_dims(rows) is not None or _is_processed(sampler, rows)


def _is_processed(sampler: Any, rows: Any) -> bool:
    """A processor that is not vLLM's own may act on any request."""
    if len(sampler.logits_processors) != len(symbols.PROCESSORS):
        return True
    bias, penalties, bad_words = sampler.logits_processors
    uses = [bias.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    if sampler.thinking_budget_state.enabled:
        uses.append(sampler.thinking_budget_state.use_thinking_budget)
    return any(use[rows].any() for use in uses)


def best_logits_needed(runner: Any, rows: Any) -> int | None:
    """How many of a token's largest logits decide the batch's tokens. Top-p and min-p only choose among the top-k."""
    if needs_every_logit(runner, rows):
        return None
    states = runner.sampler.sampling_states
    return int(states.top_k.np[rows].max(where=states.temperature.np[rows] != 0, initial=1))


def is_greedy(runner: Any, rows: Any) -> bool:
    return not runner.sampler.sampling_states.temperature.np[rows].any()


def is_plain(runner: Any, rows: Any) -> bool:
    """Whether each request is greedy or has only a temperature. FlashInfer's top-k draws from a stream on the host."""
    if needs_every_logit(runner, rows):
        return False
    states = runner.sampler.sampling_states
    unfiltered = (states.top_k, states.vocab_size), (states.top_p, 1), (states.min_p, 0)
    return all((setting.np[rows] == off).all() for setting, off in unfiltered)


def host_choices(runner: Any, rows: Any) -> tuple[bool, ...]:
    """All that decides which kernels sample a plain batch: whether any request is drawn, and whether any is scaled."""
    temperatures = runner.sampler.sampling_states.temperature.np[rows]
    return bool(temperatures.any()), bool(((temperatures != 0) & (temperatures != 1)).any())
