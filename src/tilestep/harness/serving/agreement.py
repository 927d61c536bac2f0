"""Whether two servers give the same log probabilities, and whether their weights let that mean anything."""

import math
import random
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from tilestep.harness.serving.loads import random_tokens
from tilestep.harness.serving.server import Server

_PROMPT_LENGTHS = (2, 5, 17, 40, 70, 130)
_STEPS, _WATCHED_TOKENS = 4, 8
# Rounding moves the log probabilities of a quantised model by about a tenth of what its context does.
_SHARE_OF_CONTEXT, _TIMES_NOISE = 1 / 8, 3
_SMALLEST_EFFECT = 0.02


@dataclass
class LogProbs:
    """The log probabilities of some fixed tokens, at each step of a few requests whose next token is dictated."""

    together: list[float]
    alone: list[float]  # The same requests, one at a time. The difference is the server's own rounding.
    other_context: list[float]  # Only each prompt's last token is the same. The difference is what the layers add.

    def __post_init__(self) -> None:
        if not 0 < len(self.together) == len(self.alone) == len(self.other_context):
            raise ValueError("the lists of log probabilities are empty, or differ in length")
        if not all(map(math.isfinite, (*self.together, *self.alone, *self.other_context))):
            raise ValueError("a log probability is not finite, so the sides cannot be said to agree")


class Verdict(NamedTuple):
    kind: Literal["agree", "disagree", "meaningless"]
    distance: float  # Between the sides. All of these are means of absolute differences.
    noise: float
    context: float
    limit: float

    def describe(self) -> str:
        figures = (
            f"differ by {self.distance:.3f} on average (the limit is {self.limit:.3f}). "
            f"Stock's own move by {self.noise:.3f} where another batch changes them, "
            f"and by {self.context:.3f} after another context."
        )
        return {
            "agree": f"The sides agree: their log probabilities {figures}",
            "disagree": f"THE SIDES DISAGREE: their log probabilities {figures}",
            "meaningless": "These weights make the log-probability check meaningless, since the layers add little "
            f"more than rounding does. The sides {figures}",
        }[self.kind]


def ask_log_probs(server: Server, vocabulary: int, accepts_any_draft: bool) -> LogProbs:
    """Collect a server's log probabilities. If it accepts any draft, only the steps before the first draft count."""
    counted = 2 if accepts_any_draft else _STEPS
    tokens = partial(random_tokens, random.Random(0), vocabulary)
    watched, (dictated,) = sorted(set(tokens(_WATCHED_TOKENS))), tokens(1)
    prompts = [tokens(length) for length in _PROMPT_LENGTHS]
    others = [[*tokens(len(prompt) - 1), prompt[-1]] for prompt in prompts]

    def ask(salt: str, batch: Sequence[list[int]], at_once: int) -> list[float]:
        def complete(prompt: list[int]) -> list[float]:
            # A near tie would otherwise send the two servers down different texts.
            steps = server.watch(prompt, salt, _STEPS, dictated, watched)
            values = [value for step in steps[:counted] for value in step]
            if not all(isinstance(value, float) and math.isfinite(value) for value in values):
                raise server.failure("gave log probabilities that are not finite")
            return [round(value, 4) for value in values]

        with ThreadPoolExecutor(at_once) as pool:
            return [value for values in pool.map(complete, batch) for value in values]

    return LogProbs(ask("together", prompts, len(prompts)), ask("alone", prompts, 1), ask("other", others, len(others)))


def judge(stock: LogProbs, plugin: LogProbs) -> Verdict:
    def apart(left: list[float], right: list[float]) -> float:
        return statistics.fmean(abs(a - b) for a, b in zip(left, right, strict=True))

    distance = max(apart(getattr(stock, name), getattr(plugin, name)) for name in vars(stock))
    # A step that took the same kernels in both batches has the same bits, and so says nothing of rounding.
    moves = [abs(a - b) for a, b in zip(stock.together, stock.alone, strict=True) if a != b]
    noise, context = statistics.fmean(moves or [0]), apart(stock.together, stock.other_context)
    limit = max(_TIMES_NOISE * noise, _SHARE_OF_CONTEXT * context, _SMALLEST_EFFECT / 2)
    if distance > limit:
        return Verdict("disagree", distance, noise, context, limit)
    return Verdict("agree" if context > 2 * limit else "meaningless", distance, noise, context, limit)
