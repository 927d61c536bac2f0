"""What `patch` returns."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tilestep.moe.parallel.selector import CommMethod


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
    blocks: list[str] = field(default_factory=list)  # The MoE blocks that are served whole, with their routers.
    # The calls of "moe" that were whole blocks, under "block", and by reason those in which we ran only the experts.
    block_calls: Counter[str] = field(default_factory=Counter)
    blocks_handed_back: Counter[str] = field(default_factory=Counter)
    # Likewise the delta-rule layers, the calls of "conv" that were whole ones, and those in which we ran only the conv.
    delta_layers: list[str] = field(default_factory=list)
    delta_calls: Counter[str] = field(default_factory=Counter)
    deltas_handed_back: Counter[str] = field(default_factory=Counter)

    def undo(self) -> None:
        """Give the model its own layers back. A second call does nothing."""
        if self._permanent:
            raise RuntimeError(
                "this patch cannot be undone: quantising or sharding freed the original experts; load the model again"
            )
        while self._restorers:
            self._restorers.pop()()
