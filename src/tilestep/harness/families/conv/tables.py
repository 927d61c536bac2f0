"""The cases that are checked, and those that are timed: real layer sizes, and awkward ones between them."""

from dataclasses import replace

import torch

from tilestep.harness.cases import Case, ragged_lengths
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase

_RAGGED = PrefillCase(
    "prefill, ragged", [1, 0, 67, 3, 2, 18], 136, lines=[5, 2, -1, 0, 3, 1], fresh=[3, 5], spare_tokens=5
)
_SPECULATIVE = UpdateCase(
    "update, packed and speculative", [3, 0, 1, 6, 2], 72, form="packed", lines=[4, 1, 0, 2, -1],
    accepted=[2, 1, 9, 0, 1], spare_columns=5, spare_tokens=2,
)  # fmt: skip

CHECKS: list[Case] = [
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


def prefill(dim: int, count: int, length: int) -> PrefillCase:
    return PrefillCase(f"prefill D={dim}, {count} x {length}", [length] * count, dim)


def update(dim: int, batch: int) -> UpdateCase:
    return UpdateCase(f"update D={dim}, batch {batch}", [1] * batch, dim)


# Ten times the tokens, and ten times the sequences, should take ten times as long.
_SCALING: list[Case] = [
    prefill(2048, 1, 8192),
    prefill(2048, 1, 81920),
    prefill(2048, 100, 64),
    prefill(2048, 1000, 64),
]
_ON_GPU: list[Case] = [
    prefill(2048, 1, 64),
    *_SCALING,
    prefill(8192, 1, 256),
    prefill(8192, 40, 64),
    prefill(8192, 1, 8192),
    PrefillCase("prefill D=8192, 64 ragged, 9793 tokens", ragged_lengths(64, 9793), 8192),
    prefill(4096, 1, 512),
    prefill(2048, 1, 2048),
    prefill(2048, 64, 64),
    prefill(5376, 3, 1000),
    PrefillCase("prefill D=8192, 500 x 1 and 1 x 2048", [1] * 500 + [2048], 8192),
    PrefillCase("prefill D=8192, 300 x 5 and 1 x 2048", [5] * 300 + [2048], 8192),
    replace(prefill(8192, 4, 1024), label="prefill D=8192 of 12288, 4 x 1024", margin=2048),
    replace(prefill(4096, 4, 1024), label="prefill channel-first D=4096, 4 x 1024", channel_first=True),
    PrefillCase("prefill channel-first D=4096, 200 x 3", [3] * 200, 4096, channel_first=True),
    *(update(8192, batch) for batch in (1, 40, 256)),
    update(5376, 100),
    replace(update(8192, 128), label="update D=8192 of 12288, batch 128", margin=2048),
    UpdateCase("update D=8192, 64 x 4 speculative", [4] * 64, 8192, form="packed", accepted=[2] * 64, spare_columns=3),
]

CHANGING: list[Case] = [
    PrefillCase("prefill D=2048", [1024] * 4, 2048),
    UpdateCase("update D=8192", [1] * 512, 8192),
]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """List the timed cases. A CPU gets fewer and smaller ones, since the float64 oracle runs there too."""
    if quick:
        return [prefill(8192, 40, 64), update(8192, 40)] if on_gpu else [prefill(2048, 8, 64), update(2048, 40)]
    if on_gpu:
        return _ON_GPU
    return [prefill(2048, 1, 64), prefill(8192, 40, 64), *_SCALING, update(8192, 1), update(8192, 40)]
