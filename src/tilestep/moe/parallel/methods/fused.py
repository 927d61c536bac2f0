"""FUSED_MC2: ranks write tokens and results straight into each other's windows.

    write tokens > handshake > run the experts, writing results home > handshake > combine

A handshake tells every rank that we have arrived, and waits for them all. So one window is enough: we write new tokens
only after the second handshake has shown that the old ones were used, and a peer writes new results only after the
first has shown that we have combined the old ones.
"""

import time
from typing import Any

import torch
from torch import Tensor

from tilestep._comm.peer_memory import NoPeerMemory
from tilestep._comm.ranks import Ranks
from tilestep._runtime.target import kernel_target
from tilestep.moe.parallel.methods import compute
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Addresses, Step
from tilestep.moe.parallel.windows import DIFFERENT, LATE, TAG_BITS, Handshake, Windows, WindowShape, call_tag
from tilestep.moe.torch_backend import Inputs
from tilestep.moe.weights import ExpertWeights

_POLL_SECONDS = 5e-5


def obstacle(ranks: Ranks, device: torch.device, backend: str) -> str | None:
    """Return why these ranks cannot fuse, as far as that is known without mapping any memory."""
    target = kernel_target(backend, device)
    if not ranks.on_one_host:
        return "the ranks are on different hosts"
    if target and target.ascend:
        return "Triton for Ascend cannot wait inside a kernel"
    if device.type != "cpu" and not (target and target.has_ptx):
        return 'only a CPU, and the "triton" back end on NVIDIA GPUs, can wait on it'
    return None


def serves(weights: ExpertWeights) -> bool:
    """The windows hold quantised tokens, so the weights' format must take those."""
    return weights._format.inputs is not None


def open_windows(shard: Shard, capacity: int) -> Windows:
    """Map the windows, collectively. It raises NoPeerMemory on every rank or on none."""
    if reason := obstacle(shard.ranks, shard.weights.device, shard.backend):
        raise NoPeerMemory(reason)
    format: Any = shard.weights._format.inputs
    shape = WindowShape(shard.ranks.size, capacity, shard.slots, shard.weights.hidden_size, format)
    return Windows.of(shard.ranks, shape, shard.weights.device)


def run(shard: Shard, step: Step, rows: int, windows: Windows, timeout: float) -> tuple[Tensor, Tensor]:
    """`rows` is the same on every rank. If the windows hold fewer, the call runs in several rounds."""
    capacity, handshake = windows.shape.capacity, Handshake(call_tag(rows, step.dtype_code), timeout)
    with windows.one_call():
        if rows <= capacity:
            return _round(shard, step, rows, windows, handshake)
        rounds = [
            _round(shard, step.rows(slice(first, first + capacity)), min(capacity, rows - first), windows, handshake)
            for first in range(0, rows, capacity)
        ]
    outs, counts = zip(*rounds, strict=True)
    return torch.cat(outs), torch.stack(counts).sum(0)


def _round(shard: Shard, step: Step, rows: int, windows: Windows, handshake: Handshake) -> tuple[Tensor, Tensor]:
    if shard.backend == "torch":
        return _round_on_host(shard, step, rows, windows, handshake)
    from tilestep.moe.parallel.gpu import launcher

    result = launcher.run(shard, step, rows, windows, handshake)
    if step.x.is_cpu:  # The interpreter has finished already.
        windows.check()
    return result


def _round_on_host(
    shard: Shard, step: Step, rows: int, windows: Windows, handshake: Handshake
) -> tuple[Tensor, Tensor]:
    ranks, addresses, (tokens, hidden), dtype = shard.ranks, Addresses.of(shard, step), step.x.shape, step.x.dtype
    (values, scales), experts = Inputs.of(step.x, shard.weights), addresses.by_rank(ranks.size, rows)
    first, groups = ranks.rank * rows, windows.shape.format.groups(hidden)
    for peer, wanted in zip(windows.peers, experts, strict=True):
        sent = (wanted >= 0).any(1).nonzero()[:, 0]
        peer["tokens"].view(torch.int8).view(-1, hidden)[first + sent] = values.view(torch.int8)[sent]
        peer["scales"].view(-1, groups)[first + sent] = scales[sent]  # type: ignore[index]
        peer["experts"].view(-1, shard.slots)[first : first + rows] = wanted
    _handshake(windows, ranks.rank, handshake)

    own, total = windows.own, ranks.size * rows
    received = Inputs(own["tokens"].view(-1, hidden)[:total], own["scales"].view(-1, groups)[:total])
    wanted = own["experts"].view(-1, shard.slots)[:total]
    y, counts = compute.run_experts(shard, received, wanted, shard.weights, dtype)
    results = [peer["results"].view(dtype).view(-1, shard.slots, hidden) for peer in windows.peers]
    for rank, home in enumerate(results):
        token, slot = (wanted[rank * rows : (rank + 1) * rows] >= 0).nonzero(as_tuple=True)
        home[token, slot] = y[rank * rows + token, slot]
    _handshake(windows, ranks.rank, handshake)
    return compute.finish(shard, step, addresses, results[ranks.rank][:tokens]), counts


def _handshake(windows: Windows, rank: int, handshake: Handshake) -> None:
    windows.own["state"][0] += 1
    turn, deadline = int(windows.own["state"][0]), time.monotonic() + handshake.timeout
    for peer in windows.peers:
        peer["arrivals"][rank] = turn << TAG_BITS | handshake.tag
    while (late := windows.own["arrivals"] >> TAG_BITS < turn).any():
        if time.monotonic() > deadline:
            windows.missing.copy_(late * LATE)
            windows.check()
        time.sleep(_POLL_SECONDS)
    if turn % 2:  # Only the first handshake compares tags. By the second, a peer may be in its next call.
        windows.missing.copy_((windows.own["arrivals"] % 2**TAG_BITS != handshake.tag) * DIFFERENT)
        windows.check()
