"""Checking and timing expert parallelism. The jobs here run on every rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tilestep._comm.ranks import Ranks
from tilestep.harness.cases import Mismatch, Random
from tilestep.harness.families.moe.parallel import ParallelCase
from tilestep.harness.families.moe.tables import GRANITE, MOE_SHAPES, moe
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.measure.machine import Machine
from tilestep.harness.measure.processes import Team, join_group, leave_group
from tilestep.harness.measure.timing import loop_time, replay_time
from tilestep.moe.api import fused_moe
from tilestep.moe.parallel.methods import fused
from tilestep.moe.parallel.selector import CommMethod

_TIMEOUT = 300
_ROTATION = 32


@contextmanager
def on_ranks(count: int | None, machine: Machine) -> Iterator[Callable[..., list[Any]]]:
    """Yield a function that runs a job on every rank, or here if there are none, and lists the results."""
    if count is None:
        yield lambda job, *arguments: [job(*arguments)]
        return
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # Under torchrun, we are one of the ranks.
        with Team(count, machine.device.type, _TIMEOUT) as team:
            yield team.run
        return
    if count != int(os.environ["WORLD_SIZE"]):
        raise ValueError(f"--ranks is {count}, but torchrun started {os.environ['WORLD_SIZE']}")
    join_group(int(os.environ["RANK"]), count, machine.device.type, _TIMEOUT)
    yield lambda job, *arguments: Ranks.of(None).share(job(*arguments))
    leave_group()


def _own_device(machine: Machine) -> torch.device:
    kind = machine.device.type
    return machine.device if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def check_job(case: ParallelCase, method: CommMethod, machine: Machine) -> str | None:
    """What is wrong, "" if nothing is, or None if the method cannot run here."""
    if method is CommMethod.FUSED_MC2 and fused.obstacle(Ranks.of(None), _own_device(machine), machine.backend):
        return None
    try:
        case.verify(_own_device(machine), machine.backend, method=method)
    except Mismatch as error:
        return f"rank {Ranks.of(None).rank}, {error}"
    return ""


def bench_cases(ranks: int, on_gpu: bool, quick: bool) -> list[ParallelCase]:
    name, (hidden, intermediate, experts, top_k) = (
        ("Qwen3-Next", MOE_SHAPES["Qwen3-Next"]) if on_gpu else ("Granite", GRANITE)
    )
    shape = (hidden, intermediate, -(-experts // ranks), top_k)
    layers = [moe(name, shape, tokens) for tokens in ((1, 16) if quick else (1, 4, 16, 64, 256))]
    return [
        ParallelCase(f"{layer.label} on each of {ranks} ranks", layer, [[layer.tokens]], capacity=256)
        for layer in layers
    ]


def bench_job(case: ParallelCase, machine: Machine) -> Result:
    """Check every method, and then time it by its slowest rank. All ranks make the same number of calls."""
    device, ranks, result = _own_device(machine), Ranks.of(None), Result(case.family, case.label)
    on_gpu = device.type == "cuda"
    for method in CommMethod:
        failures = ranks.share(check_job(case, method, machine))
        if any(failures):
            result.failures[OURS] = f"{method.name}: {next(filter(None, failures))}"
        if any(failure != "" for failure in failures):
            continue
        whole, arguments, layer = case.build(device, machine.backend, method=method, static_weights=True)
        random = Random(device, ranks.rank)
        batches = [whole.batch(random) for _ in range(_ROTATION if on_gpu else 4)]
        calls = [partial(layer, **batch, max_rank_tokens=whole.tokens) for batch in batches]
        (result.eager if on_gpu else result.times)[method.name] = max(ranks.share(loop_time(calls, device)))
        if on_gpu and (method is CommMethod.FUSED_MC2 or (method is CommMethod.MC2 and dist.get_backend() == "nccl")):
            result.times[method.name] = max(ranks.share(replay_time(calls * 2)))
        if on_gpu and ranks.size == 1 and method is CommMethod.FUSED_MC2:
            one_rank = partial(fused_moe, weights=arguments["weights"], static_weights=True, backend=machine.backend)
            alone = [partial(one_rank, **batch) for batch in batches]
            result.eager["fused_moe"] = loop_time(alone, device)
            result.times["fused_moe"] = replay_time(alone * 2)
    return result
