"""ALLTOALL: only what is needed travels, at the cost of reading its sizes on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.moe.parallel.agreement import compare_on_host, require_one_dtype
from tilestep.moe.parallel.methods import compute, packets
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step
from tilestep.moe.torch_backend import Inputs


def run(shard: Shard, step: Step) -> tuple[Tensor, Tensor]:
    """A token goes once to each rank that it has a route to, and a row comes back for each route."""
    ranks, addresses = shard.ranks, Addresses.of(shard, step)
    compare_on_host(ranks, None, step)
    inputs, experts = compute.quantize(shard, step.x, shard.weights), addresses.by_rank(ranks.size, len(step.x))
    routed = experts >= 0
    sizes = F.pad(torch.stack([routed.any(2).sum(1), routed.sum((1, 2))], 1), (0, 1), value=step.dtype_code)
    (tokens_out, routes_out, _), (tokens_in, routes_in, dtypes) = sizes.t().tolist(), ranks.exchange(sizes).t().tolist()
    require_one_dtype(dtypes)
    rank, token = routed.any(2).nonzero(as_tuple=True)
    packet = packets.pack([packets.pack(inputs)[token], experts[rank, token]])
    values, scales, wanted = packets.unpack(ranks.exchange(packet, tokens_out, tokens_in), [*inputs, experts])
    y, counts = compute.run_experts(shard, Inputs(values, scales), wanted, shard.weights, step.x.dtype)
    returned = ranks.exchange(y[wanted >= 0].view(torch.uint8), routes_in, routes_out).view(y.dtype)
    results = y.new_empty(len(step.x), *y.shape[1:])
    results[routed.nonzero(as_tuple=True)[1:]] = returned
    return compute.finish(shard, step, addresses, results), counts
