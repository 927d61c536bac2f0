"""Baselines for slot mapping."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.slots.cases import SlotCase, StepCase, filled
from tilestep.integrations.common.patches import find

_VLLM = "vllm.v1.worker.gpu.block_table"


def compare(case: SlotCase, arguments: Arguments) -> Comparison:
    """List a case's baselines. Its one input stays in the cache, since an engine has just written the positions."""
    device, step = arguments["positions"].device, isinstance(case, StepCase)
    source = torch.arange(len(case.block_sizes) * case.slots, device=device)
    limit = partial(torch.add, source, 1, out=torch.empty_like(source))
    baselines = []
    if not step and case.cp[0] == 1:
        baselines.append(Baseline(PLAIN, partial(_plain, case)))
    if device.type == "cuda" and not step:
        baselines.append(Baseline("windowed", partial(_windowed, case)))
    if device.type == "cuda" and peer(_VLLM):
        baselines.append(Baseline("vLLM", partial(_vllm, case)))
    return Comparison([arguments], [] if step else [[limit]], baselines, eager_only=step)


def _plain(case: SlotCase, given: Arguments) -> Callable[[], Tensor]:
    positions = given["positions"]
    tables = [torch.tensor(rows, device=positions.device) for rows in zip(*given["blocks"], strict=True)]

    def call() -> Tensor:
        requests = given["idx_mapping"].repeat_interleave(given["query_start_loc"].diff(), output_size=len(positions))
        out = positions.new_full((len(tables), case.slots), -1)
        for row, table, block in zip(out, tables, case.block_sizes, strict=True):
            row[: len(positions)] = table[requests, positions // block] * block + positions % block
        return out

    return call


def _windowed(case: SlotCase, given: Arguments) -> Callable[[], Tensor]:
    """Our own kernel, with the gather that it does not use by default."""
    tables = replace(case, gather="windowed").new_tables(given["positions"].device, None)
    return partial(case.run, {**given, "tables": filled(tables, given["blocks"])})


def _vllm(case: SlotCase, given: Arguments) -> Callable[[], Tensor]:
    sizes = (list(case.block_sizes), len(case.lengths), case.slots, case.room, given["positions"].device)
    tables = find(_VLLM).BlockTables(*sizes, **dict(zip(("cp_size", "cp_rank", "cp_interleave"), case.cp, strict=True)))
    return partial(case.run, {**given, "steps": count(), "tables": filled(tables, given["blocks"])})
