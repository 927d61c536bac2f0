"""The kernels use a table to find experts that each have a tensor of their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilestep._runtime.launch import VARIES
from tilestep._runtime.plans import ALIGNMENT


def index_experts(banks: Sequence[Any], device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """Return the device table [banks, experts, (address, row stride, column stride)], and what a plan may assume.

    That is the number of experts and then, for each bank, the two strides that its experts share and whether all their
    addresses are aligned.
    """
    table = [[(expert.data_ptr(), expert.stride(0), expert.stride(-1)) for expert in bank] for bank in banks]
    summary = [len(table[0])]
    for entries in table:
        addresses, *strides = zip(*entries, strict=True)
        summary += [stride[0] if len(set(stride)) == 1 else VARIES for stride in strides]
        summary.append(int(all(address % ALIGNMENT == 0 for address in addresses)))
    return torch.tensor(table, dtype=torch.int64, device=device), tuple(summary)


def as_stacks(specs: Sequence[Any], banks: Sequence[Any], summary: Sequence[int] | None) -> list[Any]:
    """Return each bank as a planner's stand-in for a stack, which is `aligned` only if every expert is."""
    stacks = []
    for index, (spec, bank) in enumerate(zip(specs, banks, strict=True)):
        if summary is None:
            aligned = spec.aligned and spec.stride(0) * spec.element_size() % ALIGNMENT == 0
            stacks.append(replace(spec, aligned=aligned))
        else:
            shape = (summary[0], *spec.shape) if isinstance(bank, tuple) else spec.shape
            *strides, aligned = summary[1 + 3 * index : 4 + 3 * index]
            stacks.append(replace(spec, shape=shape, strides=(0, *strides)[: len(shape)], aligned=bool(aligned)))
    return stacks
