"""One call of an expert-parallel layer, as every method sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.moe.parallel.ranks import Ranks
from tilestep.moe.pytorch import local_experts
from tilestep.moe.weights import ExpertWeights


@dataclass(frozen=True)
class Shard:
    """This rank's part of a layer."""

    ranks: Ranks
    weights: ExpertWeights  # On a shared expert's rank, that expert.
    replicated: ExpertWeights | None  # A shared expert that every rank runs on its own tokens.
    num_experts: int
    shared_ranks: int
    top_k: int
    limit: float
    backend: str

    @property
    def per_rank(self) -> int:
        return self.num_experts // (self.ranks.size - self.shared_ranks)

    @property
    def slots(self) -> int:
        """A shared expert on other ranks is a last route of weight 1, which leaves the sum's bits alone."""
        return self.top_k + (self.shared_ranks > 0)

    @property
    def shared_owner(self) -> int:
        """The rank whose shared expert serves this rank's tokens."""
        return self.ranks.rank % max(self.shared_ranks, 1)


class Step(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    active_mask: Tensor | None
    log2phy: Tensor | None

    def rows(self, some: slice) -> "Step":
        mask = None if self.active_mask is None else self.active_mask[some]
        return Step(self.x[some], self.topk_ids[some], self.topk_weights[some], mask, self.log2phy)


class Addresses(NamedTuple):
    """Where each route goes. All three are [tokens, slots]."""

    owners: Tensor  # A rank, or -1.
    experts: Tensor  # Among the owner's.
    factors: Tensor

    @classmethod
    def of(cls, shard: Shard, step: Step) -> "Addresses":
        physical = local_experts(step.topk_ids, shard.num_experts, step.log2phy, step.active_mask)
        owners = torch.where(physical >= 0, physical // shard.per_rank + shard.shared_ranks, -1)
        experts, factors = (physical % shard.per_rank).int(), step.topk_weights.float()
        if not shard.shared_ranks:
            return cls(owners, experts, factors)
        pad = torch.nn.functional.pad
        owners = pad(owners, (0, 1), value=shard.shared_owner)
        if step.active_mask is not None:
            owners = torch.where(step.active_mask[:, None], owners, -1)
        return cls(owners, pad(experts, (0, 1)), pad(factors, (0, 1), value=1))

    def by_rank(self, size: int, rows: int) -> Tensor:
        """[ranks, rows, slots]: each rank's own expert for each route, or -1."""
        ranks = torch.arange(size, device=self.owners.device)[:, None, None]
        return pad_rows(torch.where(self.owners == ranks, self.experts, -1), rows, -1)


def pad_rows(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, rows - tensor.shape[-2]), value=value)
