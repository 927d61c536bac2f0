"""The cases that are checked, and those that are timed."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from tilestep.formats import FORMATS
from tilestep.harness.cases import Case
from tilestep.harness.families.block.cases import BlockCase, RouteCase, Routing
from tilestep.harness.families.block.normed_cases import NormedCase
from tilestep.harness.families.moe.cases import in_words
from tilestep.harness.families.moe.tables import GPT_OSS, GRANITE

_DEEPSEEK = Routing("sigmoid", corrected=True, groups=(8, 4), scale=2.5)

_ROUTE = RouteCase("route, softmax", 5, 128, 16, 4)
CHECKS: list[Case] = [
    _ROUTE,
    replace(_ROUTE, label="route, no tokens", tokens=0, ragged=True),
    RouteCase("route, odd sizes in fp32", 37, 75, 60, 7, Routing(renormalize=False, biased=True), torch.float32, True),
    RouteCase("route, as in DeepSeek-V3", 3, 600, 64, 8, replace(_DEEPSEEK, dtype=torch.float32), ragged=True),
    RouteCase("route, 3 groups of 20", 4, 64, 60, 5, replace(_DEEPSEEK, groups=(3, 2)), torch.float16, True),
    RouteCase("route, groups by their best", 4, 64, 24, 6, Routing(groups=(6, 2), renormalize=False, scale=16)),
    RouteCase("route, top 32 of 1,024", 2, 32, 1024, 32, Routing("sigmoid")),
    RouteCase("route, one expert", 2, 1, 1, 1),
]

_WHOLE_BLOCKS: dict[str, Any] = {"intermediate": 128, "shared": 128}
_FEW = BlockCase("int8, a gated shared expert", 3, 160, 64, 8, 2, shared=64, shared_weighted=True, ragged=True)
CHECKS += [
    _FEW,
    replace(_FEW, label="int8, no tokens", tokens=0),
    replace(_FEW, label="int8, many tokens", tokens=70, top_k=5, shared=48, hidden=64),
    replace(_FEW, label="int8, a share of the experts", tokens=16, ranks=2, shared=0, shared_weighted=False),
    replace(_FEW, label="bf16, grouped sigmoid", format="float", experts=16, routing=_DEEPSEEK, shared_weighted=False),
    replace(_FEW, label="fp32, odd sizes", format="float", dtype=torch.float32, hidden=75, shared=21, listed=True),
    replace(_FEW, label="fp8_block, many tokens", format="fp8_block 32 32", tokens=20, intermediate=80),
    replace(_FEW, label="fp8, a bf16 shared expert", format="fp8", shared_format="float", tokens=1, ragged=False),
    replace(_FEW, label="int4, an int8 shared expert", format="int4 32 0", shared_format="int8"),
    replace(
        _FEW, label="bf16, an int8 shared expert apart", format="float", shared_format="int8", tokens=65, experts=2
    ),
    replace(_FEW, label="fp8, a listed shared expert", format="fp8", tokens=5),
    replace(_FEW, label="fp8_block, a prefill", format="fp8_block", tokens=130, hidden=256, experts=3, **_WHOLE_BLOCKS),
    BlockCase("mxfp4, as in gpt-oss", 2, 96, 96, 4, 2, format="mxfp4", routing=Routing(biased=True), **GPT_OSS),
]
CHECKS += [
    BlockCase(f"the {name} format", 2, 256, 128, 3, 2, format=name, shared=128, shared_weighted=True)
    for name in FORMATS
]
_NORMED = NormedCase(
    "with its norm, one token", 1, 256, 128, 6, 2, format="fp8_block", shared=128, shared_weighted=True
)
CHECKS += [
    _NORMED,
    replace(_NORMED, label="with its norm, no tokens", tokens=0),
    replace(_NORMED, label="with its norm, a padded batch", tokens=4, format="float", padded=True, gemma=False),
    replace(_NORMED, label="with its norm, int8", tokens=7, format="int8", experts=16, routing=_DEEPSEEK, padded=True),
    replace(_NORMED, label="with its norm, many tokens", tokens=20, format="int8", ranks=2),
    replace(_NORMED, label="with its norm, many tokens in FP8", tokens=11, hidden=320, padded=True),
    replace(
        _NORMED, label="with its norm, odd sizes in fp32", hidden=75, format="float", dtype=torch.float32, shared=21
    ),
]

_QWEN = BlockCase("Qwen3.5-35B", 1, 2048, 512, 256, 8, format="fp8_block", shared=512, shared_weighted=True)
_LAYERS = [
    _QWEN,
    replace(_QWEN, format="float"),
    replace(_QWEN, format="int8"),
    replace(_QWEN, format="int4", shared_format="float"),
    replace(_QWEN, label="Qwen3-Next", experts=512, top_k=10),
    replace(_QWEN, label="Qwen3.5-397B on 8 ranks", hidden=4096, intermediate=128, experts=512, top_k=10, shared=128),
    BlockCase("DeepSeek-V3 on 8 ranks", 1, 7168, 256, 256, 8, format="fp8_block", shared=256, routing=_DEEPSEEK),
]
_GRANITE = BlockCase("Granite", 1, *GRANITE)

CHANGING: list[Case] = [
    replace(_GRANITE, label="moe_block, Granite int8", tokens=4096),
    replace(_ROUTE, label="route", tokens=1024),
]


def normed_blocks() -> list[NormedCase]:
    return [
        NormedCase(**{**vars(_QWEN), "label": f"{_QWEN.label} with its norm, {in_words(n)}", "tokens": n})
        for n in (1, 4, 8, 32, 256, 8000)
    ]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    layers, batches = (_LAYERS, (1, 4, 16, 64, 256, 8000)) if on_gpu else ([_GRANITE], (1, 16))
    cases: list[Case] = [
        replace(layer, label=f"{layer.label} {layer.format.replace('float', 'bf16')}, {in_words(n)}", tokens=n)
        for layer, n in product(layers, batches)
    ]
    cases += normed_blocks() if on_gpu else ()
    return cases[:1] if quick else cases
