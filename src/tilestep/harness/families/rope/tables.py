"""The cases that are checked, and those that are timed."""

from dataclasses import replace

import torch

from tilestep.harness.cases import Case
from tilestep.harness.families.moe.cases import in_words
from tilestep.harness.families.rope.cases import RopeCase

_QWEN = RopeCase("Qwen3.5's heads", 3, 4, 2, 256, 32, (11, 11, 10), ragged=True)
CHECKS: list[Case] = [
    _QWEN,
    replace(_QWEN, label="no tokens", tokens=0, ragged=False),
    RopeCase("a prefill", 261, 3, 2, 32, 8, (4, 3, 1), ragged=True),
    RopeCase("one position, whole heads turned", 2, 1, 1, 64, 32, dtype=torch.float16, gemma=False, by_token=False),
    RopeCase("odd sizes in fp32", 5, 2, 3, 21, 5, (2, 2, 1), torch.float32, block_size=1, index_dtype=torch.int32),
]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    layer = replace(_QWEN, q_heads=16, ragged=False, block_size=1056 if on_gpu else 16)
    batches = (1, 4, 32, 256, 8000) if on_gpu else (1, 32)
    cases: list[Case] = [replace(layer, label=f"Qwen3.5-35B's heads, {in_words(n)}", tokens=n) for n in batches]
    return cases[:1] if quick else cases
