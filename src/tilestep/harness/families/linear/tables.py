"""The cases that are checked, and those that are timed."""

from dataclasses import replace

import torch

from tilestep.formats import FORMATS
from tilestep.harness.cases import Case
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.fp8_cases import Fp8InputsCase
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.screen_cases import ScreenCase
from tilestep.harness.families.moe.cases import in_words

_MIXED = LinearCase("FP8 blocks and bf16, one token", 1, 320, ((200, "fp8_block"), (24, "float")))
_FOUR = ((70, "int8"), (33, "fp8_block 32 64"), (8, "float"), (40, "fp8"))
_INT4 = LinearCase("int4 and bf16, one token", 1, 640, ((200, "int4"), (24, "float")))
_PACKED = ((70, "int4 32 1"), (33, "nvfp4"), (8, "mxfp4"), (90, "fp8_block"))
_BARE = LinearCase("FP8 blocks with no norm", 3, 1100, ((200, "fp8_block_w8a16"),), normed=False, added=False)
_STRIPS = replace(_INT4, hidden=3360, projections=(*_PACKED[:3], (6, "float")), biased=True)
_SWIGLU = replace(_BARE, label="SwiGLU into FP8 blocks", hidden=5120, projections=((72, "fp8_block"),), swiglu=True)
CHECKS: list[Case] = [
    _MIXED,
    replace(_MIXED, label="FP8 blocks and bf16, a few tokens", tokens=5),
    replace(_MIXED, label="no tokens", tokens=0),
    replace(_MIXED, label="four formats with biases", tokens=70, hidden=176, projections=_FOUR, biased=True),
    replace(_MIXED, label="one token with biases", hidden=75, projections=_FOUR[1:], biased=True, gemma=False),
    replace(_MIXED, label="no norm", tokens=17, normed=False, added=False, dtype=torch.float16),
    LinearCase("fp32 with no residual", 3, 75, ((21, "float"),), torch.float32, added=False, gemma=False),
    LinearCase("a plain projection", 2, 128, ((64, "float"),), normed=False, added=False),
    LinearCase("an add with no norm", 1, 128, ((64, "float"),), normed=False),
    LinearCase("one long token", 1, 8320, ((16, "fp8_block"),)),
    replace(_MIXED, label="one token of 5,120", hidden=5120, projections=((136, "fp8_block"), (6, "float"))),
    replace(_BARE, label="one long token with no norm", tokens=1, hidden=6144),
    replace(_MIXED, label="long rows in two formats", tokens=4, hidden=4352),
    replace(_BARE, label="long FP8 rows, split", tokens=20, hidden=4608, projections=((72, "fp8_block"),), biased=True),
    replace(_MIXED, label="four formats, split", tokens=70, hidden=5120, projections=_PACKED, biased=True),
    _SWIGLU,
    replace(_SWIGLU, label="SwiGLU into int4, one token", tokens=1, hidden=1024, projections=((72, "int4"),)),
    replace(_SWIGLU, label="SwiGLU into four formats", tokens=70, hidden=1100, projections=_FOUR, dtype=torch.float16),
    *(replace(_BARE, label=f"a gate into FP8 blocks, {in_words(n)}", tokens=n, gated=True) for n in (1, 3, 20)),
    replace(_BARE, label="a gate into four formats", tokens=70, projections=_FOUR, gated=True, dtype=torch.float16),
    _BARE,
    replace(_BARE, label="FP8 rows with no norm", tokens=13, hidden=200, projections=((21, "fp8_w8a16"),), biased=True),
    replace(_BARE, label="small FP8 blocks with no norm", tokens=8, projections=_FOUR[1:2], dtype=torch.float16),
    _INT4,
    replace(_INT4, label="4-bit formats with a short last group", tokens=20, hidden=203, projections=_PACKED),
    replace(_INT4, label="4-bit formats, many tokens", tokens=70, hidden=256, projections=_PACKED[:2], biased=True),
    LinearCase("int4 by whole rows, split", 4, 1024, ((40, "int4 -1 1"),), normed=False, added=False, biased=True),
    LinearCase("int4 in long splits", 16, 5120, ((24, "int4"),), normed=False, added=False),
    LinearCase("nvfp4 in long splits", 16, 5120, ((24, "nvfp4"),), normed=False, added=False),
    *(replace(_STRIPS, label=f"4-bit strips, {in_words(n)}", tokens=n) for n in (1, 3, 8)),
    replace(_STRIPS, label="FP8 strips", tokens=4, hidden=1568, projections=((2100, "fp8_block"), *_FOUR[2:])),
    LinearCase("4-bit formats in fp16", 3, 160, ((24, "int4 16 0"), (40, "nvfp4")), torch.float16),
    LinearCase("4-bit formats in fp32", 2, 96, ((24, "int4 64 1"), (20, "mxfp4")), torch.float32),
    LinearCase("the norm alone", 4, 200),
    LinearCase("the norm alone in fp32", 1, 1, dtype=torch.float32, added=False, gemma=False),
    Fp8InputsCase("a norm into FP8 inputs and floats", 5, 384, keeps_floats=True),
    Fp8InputsCase("a gate into FP8 inputs", 7, 4224, normed=False, added=False, gated=True),
    Fp8InputsCase("SwiGLU into FP8 inputs", 1, 256, normed=False, added=False, swiglu=True),
    HeadCase("a draft head", 3, 320, 2100),
    HeadCase("a draft head, no tokens", 0, 32, 5),
    HeadCase("a draft head, many tokens in fp16", 70, 96, 150, torch.float16),
    HeadCase("a draft head, one row in fp32", 1, 32, 1, torch.float32, rivals=1),
    ScreenCase("a screened head", 3, 320, 2100),
    ScreenCase("a screened head, top 20", 2, 64, 16600, 20),
    ScreenCase("a screened head, no tokens", 0, 32, 5),
    ScreenCase("a screened head, many tokens in fp16", 35, 96, 150, 2, torch.float16),
    ScreenCase("a screened head, long rows", 9, 1120, 40),
    ScreenCase("a screened head, one row in fp32", 1, 32, 1, 64, torch.float32, rivals=1),
]
CHECKS += [
    LinearCase(f"the {name} format, {in_words(tokens)}", tokens, 512, ((72, name),), biased=True)
    for name in FORMATS
    for tokens in (1, 3)
]

CHANGING: list[Case] = [
    LinearCase("norm_linear", 128, 256, ((512, "float"), (16, "float"))),
    LinearCase("add_rms_norm", 1024, 256),
]


def around_delta_rule(hidden: int, heads: tuple[int, int, int, int], format: str, tokens: int) -> list[LinearCase]:
    """The projections into and out of a delta-rule layer."""
    keys, values, name = heads[0] * heads[2], heads[1] * heads[3], format.split()[0].replace("float", "bf16")
    into = ((2 * (keys + values), format), (2 * heads[1], "float"))
    ending, out = f"{name}, {in_words(tokens)}", ((hidden, format),)
    return [
        LinearCase(f"norm and input projections {ending}", tokens, hidden, into),
        LinearCase(f"output projection {ending}", tokens, values, out, normed=False, added=False),
    ]


def dense_27b(format: str, tokens: int) -> list[LinearCase]:
    """The projections of Qwen3.5-27B. Its attention's output projection has the shape of its delta rule's."""
    hidden, intermediate, ending = 5120, 17408, f"{format}, {in_words(tokens)}"
    qkv = 2 * (24 + 4) * 256  # Each query head has a gate, and each key head a value head.
    down = LinearCase(f"SwiGLU and down {ending}", tokens, intermediate, ((hidden, format),))
    cases = [
        *around_delta_rule(hidden, (16, 48, 128, 128), format, tokens),
        LinearCase(f"norm and qkv {ending}", tokens, hidden, ((qkv, format),)),
        LinearCase(f"norm, gate and up {ending}", tokens, hidden, ((2 * intermediate, format),)),
        replace(down, normed=False, added=False, swiglu=True),
    ]
    return [replace(case, label=f"27B {case.label}") for case in cases]


def screened_heads() -> list[ScreenCase]:
    """Qwen3.5's vocabulary, with the hidden sizes of the 35B and of the 27B. Its checkpoints ask for a top-k of 20."""
    sizes = (2048, 1, 1), (2048, 1, 20), (2048, 4, 1), (2048, 32, 1), (2048, 32, 20), (5120, 1, 1)
    return [
        ScreenCase(f"screened head of {hidden}, top {top_k}, {in_words(n)}", n, hidden, 248320, top_k, rivals=0)
        for hidden, n, top_k in sizes
    ]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """List the timed cases, at the sizes of Qwen3.5-35B and Qwen3-Next, and on a GPU also of the dense 27B.

    A CPU gets a quarter of each size.
    """
    layer = (2048, (16, 32, 128, 128)) if on_gpu else (512, (4, 8, 128, 128))
    formats, batches = (("fp8_block", "float", "int8"), (1, 4, 32, 64)) if on_gpu else (("float",), (1, 32))
    cases: list[Case] = [case for f in formats for n in batches for case in around_delta_rule(*layer, f, n)]
    cases += [LinearCase(f"add and norm, {in_words(n)}", n, layer[0]) for n in (1, 32, 8000 if on_gpu else 512)]
    if on_gpu:  # Qwen3.5's vocabulary, with the hidden sizes of the 35B and of the 27B.
        sizes = (2048, 1), (2048, 4), (2048, 32), (5120, 1)
        cases += [HeadCase(f"draft head of {hidden}, {in_words(n)}", n, hidden, 248320) for hidden, n in sizes]
        cases += screened_heads()
        cases += [case for f in ("fp8_block", "int4", "nvfp4") for n in (1, 4, 16) for case in dense_27b(f, n)]
    return cases[:1] if quick else cases
