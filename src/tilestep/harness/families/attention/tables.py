"""The cases that are checked, and those that are timed."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tilestep.harness.cases import Case
from tilestep.harness.families.attention.cases import AttentionCase

_QWEN = AttentionCase("Qwen3.5's heads", (90, 0), 16, 2, 256, 80, spare=1)
CHECKS: list[Case] = [
    _QWEN,
    replace(_QWEN, label="no sequences", lengths=(), spare=0),
    replace(_QWEN, label="drafts across a tile's end", lengths=(66, 2), new=(4, 2), q_heads=8, kv_heads=1, size=64),
    AttentionCase("runs across sequences", (200, 17, 64, 0, 330, 5, 16, 90, 1, 47), 16, 16, 16, 16, (1, 1, 0)),
    AttentionCase("many parts", (700,), 1, 1, 32, 16, dtype=torch.float16, by_token=False),
    AttentionCase("odd sizes in fp32", (9, 30), 6, 2, 21, 7, (3,), 2, torch.float32, 0.3, index_dtype=torch.int64),
]


def decoding(layer: AttentionCase, lengths: Sequence[int], drafts: int = 0) -> AttentionCase:
    batch = (
        f"{len(lengths)} x {lengths[0]:,}" if len(set(lengths)) == 1 else f"{len(lengths)} of up to {max(lengths):,}"
    )
    label = f"{layer.q_heads}/{layer.kv_heads} heads, {batch}" + f" with {drafts} drafts" * bool(drafts)
    return replace(layer, label=label, lengths=tuple(lengths), new=(1 + drafts,), spare=0)


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """The heads are Qwen3.5-35B's, the 27B's, and those of one of the 397B's eight ranks."""
    layer = replace(_QWEN, block_size=1280)  # As vLLM chooses for the 35B.
    if not on_gpu or quick:
        return [decoding(layer, [200])]
    batches = [[200], [8000], [100_000], [200] * 4, [30_000] * 4, [1100] * 32, [8000] * 32, [50_000, *[500] * 31]]
    batches += [[70] * 40, [600] * 128, [600] * 256]
    others = replace(layer, q_heads=24, kv_heads=4), replace(layer, q_heads=4, kv_heads=1)
    pairs = [(layer, batch) for batch in batches] + [(each, batches[i]) for each in others for i in (0, 2, 5)]
    return [decoding(each, batch, drafts) for each, batch in pairs for drafts in (0, 3)]
