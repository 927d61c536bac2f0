"""Spreading a model's experts over the ranks of a process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.ranks import Ranks
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import ExpertWeights


@dataclass(frozen=True)
class Sharding:
    ranks: Ranks
    max_decode_tokens: int
    fused_mode: int

    def own(self, name: str, bank: Tensor) -> Tensor:
        """A view of this rank's experts."""
        if len(bank) % self.ranks.size:
            raise ValueError(f"{name} has {len(bank)} experts; expected a multiple of the {self.ranks.size} ranks")
        return bank.detach().chunk(self.ranks.size)[self.ranks.rank]

    def layer(
        self,
        weights: ExpertWeights,
        top_k: int,
        limit: float | None,
        backend: str | None,
        method: CommMethod | None = None,
    ) -> ExpertParallelMoE:
        """Collective."""
        with torch.inference_mode(False):  # Windows made in inference mode could not be written outside it.
            return ExpertParallelMoE(
                weights,
                num_experts=weights.num_experts * self.ranks.size,
                top_k=top_k,
                max_decode_tokens=self.max_decode_tokens,
                group=self.ranks.group,
                swiglu_limit=limit,
                method=method,
                fused_mode=self.fused_mode,
                backend=backend,
            )

    def check(self, weights: ExpertWeights, limit: float | None, backend: str | None) -> None:
        """Collective. Raise on every rank if they could not run this layer together. MC2 allocates nothing."""
        self.layer(weights, 1, limit, backend, CommMethod.MC2)


@contextmanager
def together(ranks: Ranks | None) -> Iterator[list[str]]:
    """Collective. The block fails on every rank or on none, and must list the same layers on each."""
    layers: list[str] = []
    try:
        yield layers
    except Exception as error:
        if ranks is not None:
            ranks.share(f"{type(error).__name__}: {error}")  # The other ranks would otherwise wait for us.
        raise
    for rank, theirs in enumerate([] if ranks is None else ranks.share(layers)):
        if isinstance(theirs, str):
            raise ValueError(f"rank {rank} could not patch its model: {theirs}")
        if theirs != layers:
            odd = min(set(theirs) ^ set(layers), default="the order of the layers")
            raise ValueError(f"rank {rank} and this one disagree on {odd}; expected the same model and arguments")
