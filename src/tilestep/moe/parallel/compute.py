"""The single-device stages, one at a time and on either back end, for methods that communicate between them."""

import torch
from torch import Tensor

from tilestep.moe import pytorch
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step
from tilestep.moe.pytorch import Inputs
from tilestep.moe.weights import ExpertWeights


def quantize(shard: Shard, x: Tensor, weights: ExpertWeights) -> Inputs:
    """x as `weights` takes it."""
    if shard.backend == "torch" or not weights.quantized:
        return Inputs.of(x, weights.quantized)
    from tilestep.moe.parallel import launchers

    return launchers.quantize(x, shard.backend)


def run_experts(
    shard: Shard, inputs: Inputs, experts: Tensor, weights: ExpertWeights, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each route's result, [rows, slots, hidden] and undefined where its expert is -1, and each expert's count."""
    if shard.backend == "torch":
        return pytorch.run_experts(inputs, experts.long(), weights, shard.limit, dtype)
    from tilestep.moe.parallel import launchers

    spread = shard.spread if weights is shard.weights else 1
    return launchers.run_experts(inputs, experts, weights, spread, shard.limit, dtype, shard.backend)


def finish(shard: Shard, step: Step, addresses: Addresses, y: Tensor) -> Tensor:
    """Sum the results that came back, [tokens, slots, hidden], and add the replicated shared expert."""
    x, live, factors = step.x, addresses.owners >= 0, addresses.factors
    if shard.replicated is not None:
        experts = pytorch.local_experts(torch.zeros_like(addresses.experts[:, :1]), 1, None, step.active_mask)
        own, _ = run_experts(shard, quantize(shard, x, shard.replicated), experts, shard.replicated, x.dtype)
        y, live = torch.cat([y, own], 1), torch.cat([live, experts >= 0], 1)
        factors = torch.nn.functional.pad(factors, (0, 1), value=1)
    out = x.new_empty(x.shape)
    if shard.backend == "torch":
        pytorch.combine(y, live, factors, None, out)
    else:
        from tilestep.moe.parallel import launchers

        launchers.combine(y, live.int() - 1, factors, out, shard.backend)
    return out
