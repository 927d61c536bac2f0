"""The traffic that a server is timed under."""

import random
import re
import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    name: str
    concurrency: int  # Requests in flight at once.
    input_tokens: int
    output_tokens: int
    prompts: int  # In one repeat.

    def __post_init__(self) -> None:
        if min(self.concurrency, self.input_tokens, self.output_tokens) < 1 or self.prompts < self.concurrency:
            raise ValueError(f"the load {self.name} needs sizes of at least 1, and a prompt for each request at once")

    @classmethod
    def parse(cls, text: str) -> "Load":
        """A name, or "requests at once:input tokens:output tokens", and perhaps ":prompts"."""
        if (name := text.strip().lower()) in LOADS:
            return LOADS[name]
        if not re.fullmatch(r"\d{1,7}(:\d{1,7}){2,3}", name):
            raise ValueError(
                f"--load is {text!r}; expected one of {', '.join(LOADS)}, or sizes such as 16:512:64, "
                "which is 16 requests at once with 512 tokens in and 64 out"
            )
        concurrency, input_tokens, output_tokens, *prompts = map(int, name.split(":"))
        return cls(name, concurrency, input_tokens, output_tokens, prompts[0] if prompts else 4 * concurrency)

    @property
    def tokens(self) -> int:
        """A request's length when it ends."""
        return self.input_tokens + self.output_tokens

    def seed(self, purpose: str) -> int:
        """Return a seed that both sides share and no other purpose has, so that a prefix cache never gets a hit."""
        return zlib.crc32(f"{self.name} {purpose}".encode())

    def describe(self) -> str:
        return f"{self.concurrency} at once, {self.input_tokens} in, {self.output_tokens} out"


def random_tokens(draw: random.Random, vocabulary: int, count: int) -> list[int]:
    """Draw tokens from the middle of a vocabulary, since special tokens lie at its ends."""
    return [draw.randrange(vocabulary // 16, vocabulary // 2) for _ in range(count)]


def random_run(draw: random.Random, vocabulary: int, count: int) -> list[int]:
    """Consecutive tokens, as in the prompts of `vllm bench serve`. With our random weights they share a topic."""
    lowest, span = vocabulary // 16, vocabulary // 2
    start = draw.randrange(span)
    return [lowest + (start + step) % span for step in range(count)]


LOADS = {
    load.name: load
    for load in (
        Load("short", 40, 64, 10, 400),  # vLLM Ascend measures its kernels with this one.
        Load("single", 1, 64, 128, 3),
        Load("few", 4, 64, 128, 8),
        Load("chat", 32, 1024, 128, 32),
        Load("long", 1, 8000, 1, 5),
        Load("busy", 128, 64, 64, 128),
        Load("peak", 256, 64, 64, 256),
    )
}
_MOST_REQUESTS_WITH_DRAFTS = 64  # Beyond that a card has no time to spare, and drafts only cost it more.


def default_loads(speculates: bool) -> list[Load]:
    return [load for load in LOADS.values() if not speculates or load.concurrency <= _MOST_REQUESTS_WITH_DRAFTS]
