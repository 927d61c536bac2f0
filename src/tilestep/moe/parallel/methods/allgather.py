"""ALLGATHER: every rank sees every token, and the partial sums are reduced."""

import torch
from torch import Tensor

from tilestep.moe.api import fused_moe
from tilestep.moe.parallel.agreement import DtypeWatch, compare_on_host
from tilestep.moe.parallel.methods import packets
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step, pad_rows


def run(shard: Shard, step: Step, rows: int) -> tuple[Tensor, Tensor]:
    ranks, x = shard.ranks, step.x
    counts = x.new_empty(shard.weights.num_experts, dtype=torch.int64)
    options = {
        "activation": shard.activation.name,
        "swiglu_limit": shard.activation.limit,
        "static_weights": shard.static_weights,
        "backend": shard.backend,
    }
    if ranks.size == 1:
        routes = {"expert_map": step.log2phy, "active_mask": step.active_mask, "shared": shard.replicated}
        return fused_moe(x, shard.weights, step.topk_ids, step.topk_weights, counts=counts, **routes, **options), counts  # type: ignore[arg-type]
    compare_on_host(ranks, rows, step)
    addresses, watch = Addresses.of(shard, step), DtypeWatch.of(ranks, x.device)
    parts = [x, addresses.owners + 1, addresses.experts, addresses.factors]  # Plus 1, so zero padding has no owner.
    packet = pad_rows(packets.pack(parts), rows)
    received = ranks.gather(watch.tagged(packet, step.dtype_code) if watch else packet)
    everyone, owners, experts, factors = packets.unpack(received, parts)
    ours = torch.where(owners == ranks.rank + 1, experts, -1)
    if ranks.rank < shard.shared_ranks:
        ours, factors = ours[:, -1:], factors[:, -1:]
    else:
        ours, factors = ours[:, : shard.top_k], factors[:, : shard.top_k]
    partial = fused_moe(everyone, shard.weights, ours, factors, counts=counts, **options)  # type: ignore[arg-type]
    total = ranks.reduce_scatter(partial.float())[: len(x)] if rows else partial.float()
    if shard.replicated is not None:
        ones = factors.new_ones(len(x), 1)
        total += fused_moe(x, shard.replicated, (ones * 0).int(), ones, active_mask=step.active_mask, **options)  # type: ignore[arg-type]
    return (watch.guarded(total, received, step.dtype_code) if watch else total).to(x.dtype), counts
