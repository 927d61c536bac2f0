"""A step is one call of an expert-parallel layer, as every method sees it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, check_optional, checking_values
from tilestep.moe import arguments
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.torch_backend import local_experts


class Step(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    active_mask: Tensor | None
    log2phy: Tensor | None

    @property
    def dtype_code(self) -> int:
        return FLOATS.index(self.x.dtype)

    def rows(self, some: slice) -> "Step":
        mask = None if self.active_mask is None else self.active_mask[some]
        return Step(self.x[some], self.topk_ids[some], self.topk_weights[some], mask, self.log2phy)


class Addresses(NamedTuple):
    """These three tensors, [tokens, slots], say where each route goes."""

    owners: Tensor  # A rank, or -1.
    experts: Tensor  # The expert's number on that rank.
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
        """Return each rank's own expert for each route, or -1, as [ranks, rows, slots]."""
        ranks = torch.arange(size, device=self.owners.device)[:, None, None]
        return pad_rows(torch.where(self.owners == ranks, self.experts, -1), rows, -1)


def pad_rows(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, rows - tensor.shape[-2]), value=value)


def check_step(shard: Shard, step: Step) -> None:
    x = step.x
    arguments.check_routes(x, step.topk_ids, step.topk_weights, step.active_mask)
    if step.topk_ids.shape[1] != shard.top_k:
        raise ValueError(f"topk_ids has {step.topk_ids.shape[1]} routes a token; expected top_k = {shard.top_k}")
    check_optional("log2phy", step.log2phy, INDICES, ("logical experts",), device=x.device)
    arguments.check_serves("weights", shard.weights, x)
    if shard.replicated is not None:
        arguments.check_serves("shared", shard.replicated, x)
    if checking_values():
        arguments.check_id_values(step.topk_ids, shard.num_experts, "log2phy", step.log2phy, step.active_mask)
