"""The correctness cases: small, awkward, and between them on every path of every kernel."""

from dataclasses import replace

import torch

from tilestep.harness.cases.base import Case
from tilestep.harness.cases.conv import PrefillCase, UpdateCase
from tilestep.harness.cases.moe import MoeCase
from tilestep.harness.cases.slots import SlotCase

_RAGGED = PrefillCase(
    "prefill, ragged", [1, 0, 67, 3, 2, 18], 136, lines=[5, 2, -1, 0, 3, 1], fresh=[3, 5], spare_tokens=5
)
_SPECULATIVE = UpdateCase(
    "update, packed and speculative", [3, 0, 1, 6, 2], 72, form="packed", lines=[4, 1, 0, 2, -1],
    accepted=[2, 1, 9, 0, 1], spare_columns=5, spare_tokens=2,
)  # fmt: skip

CONV: list[Case] = [
    _RAGGED,
    replace(_RAGGED, label="prefill, odd dim in fp32", dim=130, dtype=torch.float32, index_dtype=torch.int64),
    replace(_RAGGED, label="prefill, slice of a projection", margin=8, spare_columns=2),
    replace(_RAGGED, label="prefill, unaligned slice", margin=3),
    replace(_RAGGED, label="prefill, channel-first", channel_first=True, channel_first_state=True),
    replace(_RAGGED, label="prefill, no state", stateless=True, bias=False, activation=None),
    replace(
        _RAGGED,
        label="prefill, mixed dtypes",
        dtype=torch.float16,
        weight_dtype=torch.bfloat16,
        state_dtype=torch.float32,
    ),
    *(replace(_RAGGED, label=f"prefill, width {width}", width=width, dim=40) for width in (1, 2, 3, 8)),
    PrefillCase("prefill, 40 short sequences", [1, 5, 0, 2] * 10, 16),
    PrefillCase("prefill, channel-first and long", [150, 2], 40, channel_first=True),
    UpdateCase("update, one token", [1] * 5, 264, lines=[3, -1, 0, 6, 1], fresh=[2]),
    UpdateCase("update, odd dim in fp16", [1] * 3, 130, dtype=torch.float16, channel_first_state=True, margin=1),
    UpdateCase("update, batched", [6] * 3, 72, form="batched", lines=[1, -1, 0], width=3),
    UpdateCase("update, packed", [1, 0, 9, 2], 72, form="packed", spare_columns=2, spare_tokens=3),
    _SPECULATIVE,
    replace(_SPECULATIVE, label="update, speculative at width 1", width=1),
    replace(_SPECULATIVE, label="update, speculative at width 7", width=7, dtype=torch.float32, fresh=[0]),
]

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
SLOTS: list[Case] = [
    replace(case, label=f"{case.label}, {gather}", gather=gather)
    for case in _SLOTS
    for gather in ("direct", "windowed")
]

_SMALL = MoeCase("int8, a few tokens", 5, 128, 64, 8, 3)
MOE: list[Case] = [
    _SMALL,
    replace(_SMALL, label="int8, no tokens", tokens=0, ragged=True),
    replace(_SMALL, label="int8, one token", tokens=1),
    replace(_SMALL, label="int8, skewed batch", tokens=70, skew=2, ragged=True),
    replace(
        _SMALL, label="int8, odd sizes in fp32", hidden=75, intermediate=21, experts=5, dtype=torch.float32, ragged=True
    ),
    replace(_SMALL, label="int8, a share of the experts", ranks=3, tokens=24, index_dtype=torch.int64, ragged=True),
    replace(
        _SMALL, label="int8, shared expert and limit", shared=48, swiglu_limit=0.75, ragged=True, dtype=torch.float16
    ),
    replace(_SMALL, label="int8, a tensor per expert", listed=True),
    replace(_SMALL, label="int8, long rows", hidden=1312, intermediate=272, experts=2, top_k=2, tokens=2),
    replace(_SMALL, label="int8, top 32", experts=33, top_k=32, tokens=2, hidden=32, intermediate=16),
    replace(_SMALL, label="bf16, shared expert", quantized=False, shared=32, ragged=True),
    replace(
        _SMALL, label="fp16, odd sizes", quantized=False, dtype=torch.float16, hidden=70, intermediate=37, tokens=40
    ),
    replace(_SMALL, label="fp32, a tensor per expert", quantized=False, dtype=torch.float32, listed=True),
]

CASES = [*CONV, *SLOTS, *MOE]
