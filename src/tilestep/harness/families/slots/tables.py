"""The cases that are checked, and those that are timed: real layer sizes, and awkward ones between them."""

from dataclasses import replace

import torch

from tilestep.harness.cases import Case, ragged_lengths
from tilestep.harness.families.slots.cases import OneTableCase, SlotCase, StepCase

_GROUPS = SlotCase(
    "mixed groups", [1, 0, 700, 3, 0, 40], (16, 48, 128, 7), (16, 12, 32, 7), padded=1100, disabled=[2], dummies=[3]
)
_SLOTS = [
    _GROUPS,
    replace(_GROUPS, label="scattered positions", scattered=True, context=9000),
    SlotCase("decode", [1] * 70, padded=300, slot_dtype=torch.int32, context=40),
    SlotCase("context parallel", [300, 1, 45], (24, 16, 8), (6, 16, 8), cp=(3, 1, 4), replicated=[1]),
    SlotCase("no requests", [], padded=9),
]
CHECKS: list[Case] = [
    replace(case, label=f"{case.label}, {gather}", gather=gather)
    for case in _SLOTS
    for gather in ("direct", "windowed")
]


def slots(count: int, length: int) -> SlotCase:
    return SlotCase(f"{count} x {length}", [length] * count)


_DECODE = SlotCase("256 x 1, 4 groups, padded to 8192", [1] * 256, (16,) * 4, padded=8192)
_ON_GPU: list[Case] = [
    SlotCase("1 x 1, padded to 8192", [1], padded=8192),
    _DECODE,
    *(slots(*size) for size in ((1, 1024), (64, 1024), (1024, 1024), (1, 8192), (64, 8192), (64, 32768))),
    *(replace(slots(64, 1024), label=f"64 x 1024, CP {size}", cp=(size, 1, 1)) for size in (2, 4)),
    SlotCase("200 ragged, 8192 tokens", ragged_lengths(200, 8192)),
    StepCase("decode step, 256 requests, 4 groups", _DECODE.lengths, _DECODE.block_sizes, padded=8192),
]

CHANGING: list[Case] = [
    OneTableCase("compute_slot_mapping", [64] * 64),
    SlotCase("BlockTables, 4 groups", [64] * 64, (16,) * 4, padded=4096),
    StepCase("decode step, 4 groups", [1] * 512, (16,) * 4, padded=512),
]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    if quick:
        return [slots(1, 8192)]
    return _ON_GPU if on_gpu else [*_ON_GPU[:2], slots(1, 8192), slots(64, 1024), _ON_GPU[-1]]
