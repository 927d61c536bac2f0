"""The cases that are checked, and those that are timed."""

from dataclasses import replace

import torch

from tilestep.harness.cases import Case
from tilestep.harness.families.delta.cases import CommitCase, HeadSizes, PrefillCase, UpdateCase
from tilestep.harness.families.delta.ring_cases import RingAcceptCase, RingCase, RingFlushCase

_RAGGED = PrefillCase("prefill, ragged", [1, 0, 67, 3, 2, 18, 1], padding=[3, 6], fresh=[4, 5], spare_tokens=5)
_SPECULATIVE = UpdateCase(
    "update, packed and speculative", [3, 0, 1, 4, 2], padding=[4], accepted=[2, 1, 9, 0, 1], spare_tokens=2
)
_RING = RingCase("ring, drafts", [3, 0, 1, 4, 2, 4], held=[0, 5, 16, 13, 3, 12], padding=[4], spare_tokens=2)
_SCHEDULED = RingCase("ring, a schedule", [1] * 5, held=[0, 15, 7, 3, 0], flushes=[1, 2, 4], padding=[3])
_OPTIONS = {"bias": True, "gate": "sigmoid", "negative": True, "null_block_id": 0, "index_dtype": torch.int64}

CHECKS: list[Case] = [
    _RAGGED,
    PrefillCase("prefill, no tokens", []),
    PrefillCase("prefill, interleaved and sliced", [9, 1], (2, 4, 16, 32), interleaved=True, margin=8),
    PrefillCase("prefill, odd heads in fp32", [35, 1], (2, 2, 20, 18), 3, torch.float32, interleaved=True, margin=1),
    PrefillCase("prefill, every option", [20, 2, 1], (1, 1, 32, 16), 8, torch.float16, padding=[1], **_OPTIONS),  # type: ignore[arg-type]
    PrefillCase("prefill, a bf16 pool at width 1", [5, 1], (1, 1, 16, 80), 1, state_dtype=torch.bfloat16),
    PrefillCase("prefill, checkpoints", [130, 64, 3], (1, 1, 16, 16), fresh=[0], checkpoints=[64, 64, 64]),
    PrefillCase("prefill, checkpoints within chunks", [140, 1, 5], (1, 2, 16, 16), checkpoints=[70, 1, 2]),
    PrefillCase("prefill, a long prompt", [1090], (1, 1, 16, 16)),
    PrefillCase("prefill, scattered rows", [1, 11, 2], padding=[2], spare_tokens=1, other_rows=4),
    PrefillCase("prefill, heads of 256", [34, 1], (1, 1, 256, 256)),
    UpdateCase("update, one token", [1] * 4, padding=[1], fresh=[2]),
    UpdateCase("update, no tokens", []),
    UpdateCase("update, odd heads in fp32", [1, 1], (2, 6, 20, 18), 3, torch.float32, interleaved=True, margin=1),
    UpdateCase("update, every option", [1, 0, 9, 2], (1, 1, 32, 16), 8, torch.float16, padding=[3], **_OPTIONS),  # type: ignore[arg-type]
    UpdateCase("update, heads of 128 in an fp16 pool", [1], (1, 2, 128, 128), state_dtype=torch.float16),
    _SPECULATIVE,
    replace(_SPECULATIVE, label="update, speculative at width 1", heads=(1, 1, 16, 16), width=1, fresh=[0]),
    replace(_SPECULATIVE, label="update, speculative and scattered", heads=(1, 1, 16, 16), other_rows=3),
    replace(_SPECULATIVE, label="update, six value heads to a key head", heads=(2, 12, 16, 16)),
    CommitCase("commit, every count", [4] * 7, padding=[4], accepted=[1, 2, 3, 4, 2, 0, 9]),
    CommitCase("commit, no sequences", []),
    CommitCase("commit, odd heads", [3] * 3, (3, 6, 130, 50), 8, padding=[1], accepted=[2, 3, 3], **_OPTIONS),  # type: ignore[arg-type]
    CommitCase("commit, a bf16 pool at width 1", [2], width=1, state_dtype=torch.bfloat16, accepted=[2]),
    _RING,
    _SCHEDULED,
    RingCase("ring, no tokens", []),
    RingCase("ring, one token", [1] * 5, held=[0, 16, 15, 2, 7], padding=[3]),
    replace(_RING, label="ring, an engine's counts, scattered", accepted=[2, 1, 9, 0, 1, 4], other_rows=3),
    replace(_RING, label="ring, a bf16 pool at width 1", heads=(1, 1, 16, 80), width=1, state_dtype=torch.bfloat16),
    RingCase(
        "ring, odd heads in fp32", [2, 1], (2, 12, 40, 18), 3, torch.float32, margin=1, held=[15, 4], interleaved=True
    ),
    RingCase("ring, every option", [8, 1], (1, 1, 32, 16), 8, torch.float16, held=[30, 20], window=32, **_OPTIONS),  # type: ignore[arg-type]
    RingCase("ring, heads of 128", [4, 4], (1, 2, 128, 128), held=[9, 15]),
    RingCase("ring, more heads than cores", [2] * 3, (6, 48, 64, 16), held=[9, 15, 0]),
    replace(_SCHEDULED, label="ring, a schedule of odd heads, scattered", heads=(2, 12, 40, 18), width=1, other_rows=3),
    RingCase("ring, a schedule of many heads", [1] * 3, (6, 48, 64, 16), held=[9, 15, 0], flushes=[1]),
    RingAcceptCase(
        "ring, accept", [4, 4, 0, 2, 3, 1], held=[12, 13, 5, 16, 2, 0], accepted=[2, 4, 1, 9, 1, 0], padding=[4]
    ),
    RingAcceptCase("ring, accept one token", [1] * 3, held=[16, 15, 2], padding=[2]),
    RingFlushCase("ring, flush", [1] * 4, (2, 4, 40, 18), held=[16, 0, 3, 5], padding=[3]),
    RingFlushCase("ring, flush a schedule", [1] * 3, held=[15, 0, 3], flushes=[]),
]

QWEN: HeadSizes = (16, 32, 128, 128)  # Qwen3.5-35B's and Qwen3-Next's.
_OTHERS: list[HeadSizes] = [(16, 48, 128, 128), (4, 16, 128, 128)]  # Qwen3.5-27B's, and Qwen3.5-397B's on 4 ranks.
_RANK_OF_8: HeadSizes = (2, 8, 128, 128)  # Qwen3.5-397B's.


def in_words(heads: HeadSizes) -> str:
    k_heads, v_heads, key, value = heads
    return f"{k_heads}/{v_heads} heads of {key if key == value else f'{key} x {value}'}"


def prefill(heads: HeadSizes, count: int, length: int, decodes: int = 0) -> PrefillCase:
    """New prompts, after `decodes` running requests."""
    label = f"prefill {in_words(heads)}, {f'{decodes} x 1 and ' if decodes else ''}{count} x {length}"
    return PrefillCase(label, [1] * decodes + [length] * count, heads, fresh=range(decodes, decodes + count))


def update(heads: HeadSizes, batch: int, drafts: int = 0) -> UpdateCase:
    label = f"update {in_words(heads)}, batch {batch}{f' with {drafts} drafts' if drafts else ''}"
    return UpdateCase(label, [1 + drafts] * batch, heads, accepted=[2] * batch if drafts else None)


def ring(heads: HeadSizes, batch: int, drafts: int = 0) -> RingCase:
    """A step as vLLM's ReplaySSM takes it, with requests at every stage between two folds. A round keeps 3 tokens."""
    label = f"ring {in_words(heads)}, batch {batch}{f' with {drafts} drafts' if drafts else ''}"
    if drafts:
        held = [3 * (1 + (number + 2) % 5) for number in range(batch)]
        return RingCase(label, [1 + drafts] * batch, heads, held=held, accepted=[3] * batch)
    held = [(8 + 5 * number) % 16 for number in range(batch)]
    return RingCase(label, [1] * batch, heads, held=held, flushes=[i for i, count in enumerate(held) if count == 15])


def _on_gpu(heads: HeadSizes) -> list[Case]:
    return [
        *(prefill(heads, *batch) for batch in ((40, 64), (1, 1024, 39), (1, 2048), (1, 8000), (8, 1024))),
        *(update(heads, *batch) for batch in ((1,), (32,), (256,), (32, 2), (32, 4))),
    ]


CHANGING: list[Case] = [
    PrefillCase("gated_delta_fn", [256] * 4, (2, 4, 64, 64)),
    UpdateCase("gated_delta_update", [1] * 512, (2, 4, 64, 64)),
]


def benchmarks(on_gpu: bool, quick: bool) -> list[Case]:
    """List the timed cases. A CPU gets fewer and smaller ones, since the float64 oracle runs there too."""
    if quick:
        return [prefill(QWEN, 40, 64), update(QWEN, 32)] if on_gpu else [update(QWEN, 4)]
    if not on_gpu:
        return [prefill(QWEN, 1, 512), prefill(QWEN, 8, 64), update(QWEN, 1), update(QWEN, 32)]
    cases = [case for heads in (QWEN, *_OTHERS) for case in _on_gpu(heads)]
    next_style = [prefill(QWEN, 1, 2048), update(QWEN, 1)]
    cases += [replace(case, label=f"{case.label}, interleaved", interleaved=True) for case in next_style]
    batches = (1,), (4,), (32,), (128,), (1, 3), (4, 3), (32, 3)
    cases += [ring(heads, *batch) for heads in (QWEN, _OTHERS[0], _RANK_OF_8) for batch in batches]
    return [*cases, prefill(QWEN, 1, 64), prefill(QWEN, 1, 65536)]
