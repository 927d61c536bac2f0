"""The cases that are checked, and those that are timed."""

from dataclasses import replace

import torch

from tilestep.formats import FORMATS
from tilestep.harness.cases import Case
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.moe.cases import in_words

_MIXED = LinearCase("FP8 blocks and bf16, one token", 1, 320, ((200, "fp8_block"), (24, "float")))
_FOUR = ((70, "int8"), (33, "fp8_block 32 64"), (8, "float"), (40, "fp8"))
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
    LinearCase("the norm alone", 4, 200),
    LinearCase("the norm alone in fp32", 1, 1, dtype=torch.float32, added=False, gemma=False),
    HeadCase("a draft head", 3, 320, 2100),
    HeadCase("a draft head, no tokens", 0, 32, 5),
    HeadCase("a draft head, many tokens in fp16", 70, 96, 150, torch.float16),
    HeadCase("a draft head, one row in fp32", 1, 32, 1, torch.float32, rivals=1),
]
CHECKS += [
    LinearCase(f"the {name} format, {in_words(tokens)}", tokens, 512, ((72, name),), biased=True)
    for name, format in FORMATS.items()
    for tokens in (1, 3)
    if not format.packed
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


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """List the timed cases, at the sizes of Qwen3.5-35B and Qwen3-Next. A CPU gets a quarter of each size."""
    layer = (2048, (16, 32, 128, 128)) if on_gpu else (512, (4, 8, 128, 128))
    formats, batches = (("fp8_block", "float", "int8"), (1, 4, 32, 64)) if on_gpu else (("float",), (1, 32))
    cases: list[Case] = [case for f in formats for n in batches for case in around_delta_rule(*layer, f, n)]
    cases += [LinearCase(f"add and norm, {in_words(n)}", n, layer[0]) for n in (1, 32, 8000 if on_gpu else 512)]
    if on_gpu:  # Qwen3.5's vocabulary, with the hidden sizes of the 35B and of the 27B.
        sizes = (2048, 1), (2048, 4), (2048, 32), (5120, 1)
        cases += [HeadCase(f"draft head of {hidden}, {in_words(n)}", n, hidden, 248320) for hidden, n in sizes]
    return cases[:1] if quick else cases
