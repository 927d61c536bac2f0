"""Spreading a model's experts over the ranks of a process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tilestep._comm.ranks import Ranks
from tilestep.moe.activations import Activation
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import ExpertWeights


@dataclass(frozen=True)
class ExpertSplit:
    """An equal share of every layer's experts for each rank."""

    ranks: Ranks
    max_decode_tokens: int
    fused_mode: int

    def own(self, name: str, weights: ExpertWeights) -> ExpertWeights:
        """A view of this rank's experts."""
        if (count := weights.num_experts) % self.ranks.size:
            raise ValueError(f"{name} has {count} experts; expected a multiple of the {self.ranks.size} ranks")
        return weights._map(lambda bank: bank.detach().chunk(self.ranks.size)[self.ranks.rank])

    def layer(
        self,
        weights: ExpertWeights,
        top_k: int,
        activation: Activation,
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
                activation=activation.name,
                swiglu_limit=activation.limit,
                method=method,
                fused_mode=self.fused_mode,
                backend=backend,
            )

    def check(self, weights: ExpertWeights, activation: Activation, backend: str | None) -> None:
        """Collective. Raise on every rank if they could not run this layer together. MC2 allocates nothing."""
        self.layer(weights, 1, activation, backend, CommMethod.MC2)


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
