"""What `patch` returns."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tilestep.moe.parallel.selector import CommMethod


@dataclass
class Tally:
    """What the patched layers write to. It refers to no layer, so that a model is freed as soon as it is dropped."""

    calls: Counter[str] = field(default_factory=lambda: Counter(conv=0, moe=0))
    handed_back: Counter[str] = field(default_factory=Counter)


def count(counter: Counter[str], key: str) -> None:
    # A compiled graph would be guarded on the count, and so be compiled again for every call.
    if not torch.compiler.is_compiling():
        counter[key] += 1


@dataclass
class Patch:
    """What was done to a model, and the proof that it runs. Layers go by their names in `named_modules()`."""

    calls: Counter[str]  # Served calls of "conv" and "moe".
    handed_back: Counter[str]  # Calls that a replaced layer left to transformers, by reason.
    replaced: dict[str, str]  # Each layer's operator.
    declined: dict[str, str]  # Layers that were left as they are, and why.
    methods: dict[str, Counter[CommMethod]]  # Each expert-parallel layer's calls, by method.
    _restorers: list[Callable[[], None]] = field(repr=False)
    _permanent: bool = field(repr=False)

    def undo(self) -> None:
        """Give the model its own layers back. A second call does nothing."""
        if self._permanent:
            raise RuntimeError(
                "this patch cannot be undone: quantising or sharding freed the original experts; load the model again"
            )
        while self._restorers:
            self._restorers.pop()()
