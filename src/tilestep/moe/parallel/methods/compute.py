"""These functions run one stage at a time, on any back end, for methods that communicate between the stages."""

import torch
from torch import Tensor

from tilestep.moe import torch_backend
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step
from tilestep.moe.torch_backend import Inputs
from tilestep.moe.weights import ExpertWeights


def quantize(shard: Shard, x: Tensor, weights: ExpertWeights) -> Inputs:
    """Return the rows of x as `weights` takes them."""
    if shard.backend == "torch" or (format := weights._format.inputs) is None:
        return Inputs.of(x, weights)
    from tilestep.moe.parallel.methods import launchers

    return Inputs(*launchers.quantize(launchers.QuantizeCall(launchers.dense(x), format, shard.backend)))


def run_experts(
    shard: Shard, inputs: Inputs, experts: Tensor, weights: ExpertWeights, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return each route's result, [rows, slots, hidden] and undefined for expert -1, and each expert's count."""
    if shard.backend == "torch":
        y = torch_backend.run_experts(inputs, experts, weights, shard.activation, dtype)
        return y, torch_backend.count_routes(experts, weights.num_experts)
    from tilestep.moe.parallel.methods import launchers

    (values, scales), global_experts = (
        map(launchers.dense, inputs),
        shard.global_experts if weights is shard.weights else 1,
    )
    options = (shard.activation, dtype, shard.backend, shard.static_weights)
    return launchers.run_experts(launchers.ExpertsCall(values, scales, experts, weights, global_experts, *options))


def finish(shard: Shard, step: Step, addresses: Addresses, y: Tensor) -> Tensor:
    """Sum the results that came back, [tokens, slots, hidden], and add the replicated shared expert."""
    x, live, factors = step.x, addresses.owners >= 0, addresses.factors
    if shard.replicated is not None:
        experts = torch_backend.local_experts(torch.zeros_like(addresses.experts[:, :1]), 1, None, step.active_mask)
        own, _ = run_experts(shard, quantize(shard, x, shard.replicated), experts, shard.replicated, x.dtype)
        y, live = torch.cat([y, own], 1), torch.cat([live, experts >= 0], 1)
        factors = torch.nn.functional.pad(factors, (0, 1), value=1)
    out = x.new_empty(x.shape)
    if shard.backend == "torch":
        torch_backend.combine(y, live, factors, None, out)
    else:
        from tilestep.moe.parallel.methods import launchers

        route_experts = launchers.dense(live.int() - 1)
        launchers.combine(launchers.CombineCall(launchers.dense(y), route_experts, factors, out, shard.backend))
    return out
