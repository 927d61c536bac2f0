"""Each rank holds a shard of an expert-parallel layer, which must fit the other ranks'."""

from dataclasses import dataclass
from typing import Any

from tilestep._comm.ranks import Ranks
from tilestep._core.checks import check_flag, check_int
from tilestep._runtime.target import choose_backend, kernel_target
from tilestep.moe import arguments
from tilestep.moe.activations import Activation
from tilestep.moe.router.router import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, ExpertWeights


@dataclass(frozen=True)
class Shard:
    """A shard is this rank's part of a layer."""

    ranks: Ranks
    weights: ExpertWeights  # On a shared expert's rank, that expert.
    replicated: ExpertWeights | None  # A shared expert that every rank runs on its own tokens.
    num_experts: int
    shared_ranks: int
    top_k: int
    activation: Activation
    backend: str
    static_weights: bool = False

    @property
    def per_rank(self) -> int:
        return self.num_experts // (self.ranks.size - self.shared_ranks)

    @property
    def slots(self) -> int:
        """Count a token's routes. A shared expert on other ranks is one, of weight 1, so the sum keeps its bits."""
        return self.top_k + (self.shared_ranks > 0)

    @property
    def shared_owner(self) -> int:
        """Return the rank whose shared expert serves this rank's tokens."""
        return self.ranks.rank % max(self.shared_ranks, 1)

    @property
    def global_experts(self) -> int:
        """Count the experts like this rank's that the routes are spread over, on all ranks. This sets the tiles."""
        return self.num_experts if self.ranks.rank >= self.shared_ranks else self.shared_ranks * self.slots

    @property
    def layout(self) -> dict[str, object]:
        """Return what the ranks address each other by, on which all must agree."""
        return {
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "shared_expert_ranks": self.shared_ranks,
            "backend": self.backend,
            "the device type": self.weights.device.type,
            "the hidden size": self.weights.hidden_size,
        }


def make_shard(
    ranks: Ranks,
    weights: Any,
    shared: Any,
    num_experts: int,
    shared_ranks: int,
    top_k: int,
    activation: Activation,
    backend: str | None,
    static_weights: bool = False,
) -> Shard:
    shared_ranks = check_int("shared_expert_ranks", shared_ranks, 0, ranks.size - 1)
    holders = ranks.size - shared_ranks
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS * holders)
    if num_experts % holders:
        raise ValueError(f"num_experts is {num_experts}; expected a multiple of the {holders} ranks that hold experts")
    if ranks.rank < shared_ranks and (weights is not None or shared is None):
        raise ValueError(f"rank {ranks.rank} holds only the shared expert; pass weights=None and shared")
    own = shared if ranks.rank < shared_ranks else weights
    arguments.check_weight_types(own, shared)
    if ranks.rank >= shared_ranks and own.num_experts != num_experts // holders:
        raise ValueError(f"weights has {own.num_experts} experts; expected this rank's {num_experts // holders}")
    arguments.check_activation(activation, own, shared)
    kernel_target(backend, own.device)
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    replicated = None if shared_ranks else shared
    options = (choose_backend(backend, own.device), check_flag("static_weights", static_weights))
    return Shard(ranks, own, replicated, num_experts, shared_ranks, top_k, activation, *options)


def require_agreement(settings: list[Any]) -> None:
    """Raise unless the ranks agree. `settings` holds each rank's values by name, or else its error message."""
    first: dict[str, tuple[int, object]] = {}
    for rank, theirs in enumerate(settings):
        if isinstance(theirs, str):
            raise ValueError(f"rank {rank} could not build this layer: {theirs}")
        for name, value in theirs.items():
            earlier, expected = first.setdefault(name, (rank, value))
            if value != expected:
                raise ValueError(
                    f"ranks disagree on {name}: rank {earlier} has {expected}, and rank {rank} has {value}"
                )
