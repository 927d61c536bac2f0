"""The benchmark cases: real layer sizes, and awkward ones between them."""

import random
from dataclasses import replace

from tilestep.harness.cases.base import Case
from tilestep.harness.cases.conv import PrefillCase, UpdateCase
from tilestep.harness.cases.moe import MoeCase, in_words
from tilestep.harness.cases.slots import SlotCase, StepCase


def ragged_lengths(count: int, total: int) -> list[int]:
    cuts = sorted(random.Random(0).sample(range(1, total), count - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]


def prefill(dim: int, count: int, length: int) -> PrefillCase:
    return PrefillCase(f"prefill D={dim}, {count} x {length}", [length] * count, dim)


def update(dim: int, batch: int) -> UpdateCase:
    return UpdateCase(f"update D={dim}, batch {batch}", [1] * batch, dim)


def slots(count: int, length: int) -> SlotCase:
    return SlotCase(f"{count} x {length}", [length] * count)


# Hidden size, intermediate size, experts and top-k.
MOE_SHAPES = {
    "Qwen3-Next": (2048, 512, 512, 10),
    "Qwen3-30B": (2048, 768, 128, 8),
    "DeepSeek-V3 shard": (7168, 2048, 32, 8),
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
}
GRANITE = (1024, 512, 32, 8)


def moe(name: str, shape: tuple[int, int, int, int], tokens: int, quantized: bool = True, skew: float = 0) -> MoeCase:
    label = f"{name} {'int8' if quantized else 'bf16'}, {in_words(tokens)}{', skewed' if skew else ''}"
    return MoeCase(label, tokens, *shape, quantized=quantized, skew=skew)


# Ten times the tokens, and ten times the sequences, should take ten times as long.
_SCALING: list[Case] = [
    prefill(2048, 1, 8192),
    prefill(2048, 1, 81920),
    prefill(2048, 100, 64),
    prefill(2048, 1000, 64),
]
_CONV: list[Case] = [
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

_DECODE = SlotCase("256 x 1, 4 groups, padded to 8192", [1] * 256, (16,) * 4, padded=8192)
_SLOTS: list[Case] = [
    SlotCase("1 x 1, padded to 8192", [1], padded=8192),
    _DECODE,
    *(slots(*size) for size in ((1, 1024), (64, 1024), (1024, 1024), (1, 8192), (64, 8192), (64, 32768))),
    *(replace(slots(64, 1024), label=f"64 x 1024, CP {size}", cp=(size, 1, 1)) for size in (2, 4)),
    SlotCase("200 ragged, 8192 tokens", ragged_lengths(200, 8192)),
    StepCase("decode step, 256 requests, 4 groups", _DECODE.lengths, _DECODE.block_sizes, padded=8192),
]

_MOE: list[Case] = [
    *(moe(*named, tokens) for named in MOE_SHAPES.items() for tokens in (1, 4, 16, 64, 256, 4096)),
    *(moe("Qwen3-Next", MOE_SHAPES["Qwen3-Next"], tokens, skew=1) for tokens in (16, 64, 256)),
    *(moe(*named, tokens, quantized=False) for named in MOE_SHAPES.items() for tokens in (1, 16, 256, 1024, 4096)),
]
_MOE.sort(key=lambda case: case.label.split(",")[0])  # So that each layer's weights are made once.

_CPU_MOE: list[Case] = [moe("Granite", GRANITE, tokens) for tokens in (1, 16, 64, 256, 1024)]


def benchmark_cases(on_gpu: bool, quick: bool) -> list[Case]:
    """A CPU gets fewer and smaller cases, since the float64 oracle runs there too."""
    if quick and on_gpu:
        qwen = [moe("Qwen3-Next", MOE_SHAPES["Qwen3-Next"], tokens) for tokens in (1, 16)]
        return [prefill(8192, 40, 64), update(8192, 40), slots(1, 8192), *qwen]
    if quick:
        return [prefill(2048, 8, 64), update(2048, 40), slots(1, 8192), _CPU_MOE[0], _CPU_MOE[1]]
    if on_gpu:
        return [*_CONV, *_SLOTS, *_MOE]
    conv = [prefill(2048, 1, 64), prefill(8192, 40, 64), *_SCALING, update(8192, 1), update(8192, 40)]
    return [*conv, *_SLOTS[:2], slots(1, 8192), slots(64, 1024), _SLOTS[-1], *_CPU_MOE]
