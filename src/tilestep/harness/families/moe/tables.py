"""The cases that are checked, and those that are timed: real layer sizes, and awkward ones between them."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from tilestep.formats import FORMATS
from tilestep.harness.cases import Case
from tilestep.harness.families.moe.cases import MoeCase, OneRankCase, in_words
from tilestep.moe.activations import ACTIVATIONS
from tilestep.moe.parallel.selector import CommMethod

_SMALL = MoeCase("int8, a few tokens", 5, 128, 64, 8, 3)
CHECKS: list[Case] = [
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
    replace(_SMALL, label="bf16, shared expert", format="float", shared=32, ragged=True),
    replace(
        _SMALL, label="fp16, odd sizes", format="float", dtype=torch.float16, hidden=70, intermediate=37, tokens=40
    ),
    replace(_SMALL, label="fp32, a tensor per expert", format="float", dtype=torch.float32, listed=True),
]

_ODD = replace(_SMALL, hidden=176, intermediate=80, experts=3, top_k=2, biased=True)
CHECKS += [
    replace(
        _ODD, label="int8, interleaved with biases", interleaved=True, shared=16, shared_weighted=True, ragged=True
    ),
    replace(_ODD, label="int8, not gated", gated=False, activation="relu2", listed=True),
    replace(_ODD, label="fp8, a large batch", format="fp8", tokens=70, dtype=torch.float16),
    replace(_ODD, label="fp8_block, a cut block", format="fp8_block", intermediate=192, tokens=1, listed=True),
    replace(_ODD, label="fp8_block, small blocks", format="fp8_block 64 32", interleaved=True, tokens=70, ragged=True),
    replace(_ODD, label="fp8_block, an int8 shared expert", format="fp8_block 32 64", shared=48, shared_format="int8"),
    replace(_ODD, label="int4, zero points in fp16", format="int4 32 1", dtype=torch.float16, tokens=70, ragged=True),
    replace(_ODD, label="int4, whole rows in fp32", format="int4 -1 1", dtype=torch.float32, hidden=75, listed=True),
    replace(_ODD, label="int4, a bf16 shared expert", format="int4 16 0", tokens=1, shared=48, shared_format="float"),
    replace(_ODD, label="mxfp4, as in gpt-oss", format="mxfp4", hidden=352, interleaved=True, activation="swigluoai"),
    replace(
        _ODD, label="nvfp4, not gated in fp16", format="nvfp4", gated=False, activation="relu2", dtype=torch.float16
    ),
]

_FEW = replace(_SMALL, tokens=3, hidden=176, intermediate=80, experts=7, top_k=5, shared=48, shared_weighted=True)
_BLOCKS = MoeCase("fp8_block, a prefill", 150, 256, 256, 3, 2, format="fp8_block", skew=2, shared=128, ragged=True)
CHECKS += [
    replace(_FEW, label="fp8_block, a few tokens", format="fp8_block 64 32", ranks=2, ragged=True, interleaved=True),
    replace(_FEW, label="fp8, one token, not gated", format="fp8", tokens=1, gated=False, shared_format="float"),
    replace(_FEW, label="fp16, one token", format="float", dtype=torch.float16, tokens=1, hidden=75, swiglu_limit=0.75),
    _BLOCKS,
]

# Every format and every activation that is registered is checked, with no further entry here.
_BUSY = replace(_SMALL, tokens=20, hidden=256, intermediate=128, experts=3, top_k=2, shared=128, ragged=True)
CHECKS += [replace(_BUSY, label=f"the {name} format", format=name) for name in FORMATS]
CHECKS += [
    replace(_SMALL, label=f"the {name} activation", format="float", dtype=torch.float32, activation=name)
    for name in ACTIVATIONS
]

# Hidden size, intermediate size, experts and top-k.
MOE_SHAPES = {
    "Qwen3-Next": (2048, 512, 512, 10),
    "Qwen3-30B": (2048, 768, 128, 8),
    "DeepSeek-V3 shard": (7168, 2048, 32, 8),
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
}
GRANITE = (1024, 512, 32, 8)


def moe(name: str, shape: tuple[int, int, int, int], tokens: int, format: str = "int8", skew: float = 0) -> MoeCase:
    label = (
        f"{name} {'bf16' if format == 'float' else format.split()[0]}, {in_words(tokens)}{', skewed' if skew else ''}"
    )
    return MoeCase(label, tokens, *shape, format=format, skew=skew)


_NARROW_SHAPES = {
    "Qwen3.5-35B": (2048, 512, 256, 8),
    "Qwen3-Next": MOE_SHAPES["Qwen3-Next"],
    "Qwen3.5-397B on 8 ranks": (4096, 128, 512, 10),
    "DeepSeek-V3 shard": MOE_SHAPES["DeepSeek-V3 shard"],
}
_NEIGHBOURS = ((1, 2), (1, 4), (4, 1), (1, 8), (4, 4))  # Requests, and each one's tokens.
_NARROW_BATCHES = ((1, 0), (16, 0), (64, 0), (64, 1), (256, 0), (4096, 0), (8192, 0))  # Tokens and skew.
GPT_OSS: dict[str, Any] = {"interleaved": True, "biased": True, "activation": "swigluoai"}

_ON_GPU: list[Case] = [
    *(
        moe(*named, tokens, format, skew)
        for named, format, (tokens, skew) in product(_NARROW_SHAPES.items(), ("fp8_block", "int4"), _NARROW_BATCHES)
    ),
    *(
        moe("Qwen3.5-35B", _NARROW_SHAPES["Qwen3.5-35B"], tokens, f)
        for f in ("fp8", "nvfp4")
        for tokens in (1, 64, 4096)
    ),
    *(
        MoeCase(
            f"{name} fp8_block, {count} x {each} neighbours",
            count * each,
            *_NARROW_SHAPES[name],
            format="fp8_block",
            run_of=each,
        )
        for name, (count, each) in product(("Qwen3.5-35B", "Qwen3.5-397B on 8 ranks"), _NEIGHBOURS)
    ),
    *(replace(moe("gpt-oss-20b", (2880, 2880, 32, 4), n, "mxfp4", skew), **GPT_OSS) for n, skew in _NARROW_BATCHES),
    *(moe(*named, tokens) for named in MOE_SHAPES.items() for tokens in (1, 4, 16, 64, 256, 4096)),
    *(moe("Qwen3-Next", MOE_SHAPES["Qwen3-Next"], tokens, skew=1) for tokens in (16, 64, 256)),
    *(moe(*named, tokens, "float") for named in MOE_SHAPES.items() for tokens in (1, 16, 256, 1024, 4096)),
]
_ON_GPU.sort(key=lambda case: case.label.split(",")[0])  # So that each layer's weights are made once.

_ON_CPU: list[Case] = [moe("Granite", GRANITE, tokens) for tokens in (1, 16, 64, 256, 1024)]
_ON_CPU += [moe("Granite", GRANITE, 16, name) for name in FORMATS if name != "int8"]


CHANGING: list[Case] = [
    MoeCase("fused_moe, Granite int8", 4096, *GRANITE),
    OneRankCase("FUSED_MC2 on one rank", 512, *GRANITE, method=CommMethod.FUSED_MC2),
    OneRankCase("MC2 on one rank", 512, *GRANITE, method=CommMethod.MC2),
    OneRankCase("dispatch_gmm_combine_decode", 256, *GRANITE),
]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """List the timed cases. A CPU gets fewer and smaller ones, since the float64 oracle runs there too."""
    if on_gpu:
        return [moe("Qwen3-Next", MOE_SHAPES["Qwen3-Next"], tokens) for tokens in (1, 16)] if quick else _ON_GPU
    return _ON_CPU[:2] if quick else _ON_CPU
