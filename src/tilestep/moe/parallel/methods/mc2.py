"""MC2 runs separate steps over fixed-size buffers, so that nothing is read on the host."""

import torch
from torch import Tensor

from tilestep.moe.parallel.agreement import DtypeWatch, compare_on_host
from tilestep.moe.parallel.methods import compute, packets
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step, pad_rows
from tilestep.moe.torch_backend import Inputs


def run(shard: Shard, step: Step, rows: int) -> tuple[Tensor, Tensor]:
    """Every rank sends every rank `rows` rows, which are zeros where the token has no route there."""
    ranks, addresses, tokens = shard.ranks, Addresses.of(shard, step), len(step.x)
    compare_on_host(ranks, rows, step)
    inputs, experts = compute.quantize(shard, step.x, shard.weights), addresses.by_rank(ranks.size, rows)
    payload = torch.where((experts >= 0).any(2, keepdim=True), pad_rows(packets.pack(inputs), rows), 0)
    packet, watch = packets.pack([payload, experts]), DtypeWatch.of(ranks, step.x.device)
    received = ranks.exchange(watch.tagged(packet, step.dtype_code) if watch else packet).flatten(0, 1)
    values, scales, wanted = packets.unpack(received, [*inputs, experts])
    y, counts = compute.run_experts(shard, Inputs(values, scales), wanted, shard.weights, step.x.dtype)
    returned = ranks.exchange(y.view(torch.uint8)).view(y.dtype).unflatten(0, (ranks.size, rows))
    token, slot = (torch.arange(size, device=y.device) for size in (tokens, shard.slots))
    out = compute.finish(shard, step, addresses, returned[addresses.owners.clamp(min=0), token[:, None], slot])
    return watch.guarded(out, received, step.dtype_code) if watch else out, counts
