"""A contest sets one of an engine's layers up so that our code and the engine's can run the same made-up steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Side = Callable[[], Sequence[Tensor]]  # It runs a step. Each of its results has a row for each token.

# How far the median token may be from the engine's. Two right sides differ by under 1% in 16 bits. Where they quantise
# their activations each in its own way, they differ by up to 6%.
PLAIN_TOLERANCE, QUANTISED_TOLERANCE = 0.03, 0.1


class Size(NamedTuple):
    tokens: int
    is_prefill: bool = False

    def __str__(self) -> str:
        return f"{'a prefill' if self.is_prefill else 'a decode step'} of {self.tokens}"


class Pair(NamedTuple):
    """One step, for both sides. Neither may write to its inputs, to the other's states or to the engine's caches."""

    ours: Side
    theirs: Side
    passes: int = 1  # A step that keeps states is repeated, so that a wrong state shows in a later result.
    ties: Callable[[], Tensor] | None = None  # A mask of the tokens for which two right sides may differ at will.
    # Our PyTorch code. If it is given, the self-check takes it in place of `theirs`, which is no fair judge here.
    plain: Side | None = None


class Contest(ABC):
    """Building one is cheap, and changes nothing."""

    name: str  # As in "tilestep leaves the experts to vLLM".
    kind: str  # The shapes and formats. Layers of one name and kind share a verdict, so all ranks must spell it alike.
    tolerance: float = PLAIN_TOLERANCE

    @property
    def title(self) -> str:
        return f"{self.name} ({self.kind})"

    @abstractmethod
    def pair(self, size: Size, seed: int) -> Pair:
        """A step of about this size, on the layer's own weights and on inputs that `seed` picks."""

    @abstractmethod
    def hand_back(self, reason: str) -> None:
        """Leave the layer to the engine for good, and count that."""
