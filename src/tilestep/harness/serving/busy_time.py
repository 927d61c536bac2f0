"""A card's busy time, from the spans of its kernels, and what that time goes to."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from statistics import median
from typing import Any

Span = tuple[int, int, str]  # A kernel's start and duration in nanoseconds, and its name.

_MARK = "spin_kernel"  # The probe launches it before each step.
# One of these is in each delta-rule layer of a decode step.
_RECURRENCE = re.compile("delta_update|delta_ring_(decode|verify|apply)|recurrent_gated_delta")
_NAME_LENGTH = 96  # C++ templates have names of kilobytes.
# By a kernel's name, in lower case. The first match counts.
_CATEGORIES = {
    "experts": r"moe|router_|topk_?gating|topksoftmax|expert|act_and_mul|silu_and_mul|silu_mul|swiglu|humming|marlin",
    "delta rule and conv": r"gdn|delta|conv|chunk_|recurrent|mamba|selective|l2norm|layer_norm_fwd|solve_tril|_states_",
    "attention": r"attn|attention|flash(?!infer)|fmha|reshape_and_cache|rope|rotary|slot|block_table",
    "norms": r"norm|rsqrt",
    "quantising": r"quant|scale_1x128|linear_inputs",
    # Libraries put these in other names too.
    "dense matmuls": r"linear_mat|linear_few|screen_|shortlist_|gemm|gemv|nvjet|cutlass|cublas|splitk|scaled_mm",
    "other": r"",
}


def summarise(spans: Iterable[Span]) -> dict[str, Any]:
    """The fields of a `Profile`. Time in which kernels overlap goes to the one that started first."""
    runs = groupby(_added_times(spans), key=lambda kernel: _MARK in kernel[0])
    steps = [list(kernels) for is_mark, kernels in runs if not is_mark]
    busy: dict[str, int] = {}
    for name, time in (kernel for step in steps for kernel in step):
        busy[name] = busy.get(name, 0) + time
    kernel_ms = {name: round(busy[name] / 1e6, 3) for name in sorted(busy, key=busy.__getitem__, reverse=True)}
    figures = {"launches": sum(map(len, steps)), "kernel_ms": kernel_ms}
    if not steps:
        return figures
    step = sorted(steps, key=_total)[len(steps) // 2]
    return {**figures, "step_ms": round(_total(step) / 1e6, 3), **_delta_rule_layer(step)}


def _added_times(spans: Iterable[Span]) -> Iterator[tuple[str, int]]:
    """Each kernel's name, and what it adds to the union of the spans that started before it."""
    covered = 0
    for start, duration, name in sorted(spans):
        yield name.removeprefix("void ")[:_NAME_LENGTH], max(start + duration - max(start, covered), 0)
        covered = max(covered, start + duration)


def _total(kernels: list[tuple[str, int]]) -> int:
    return sum(time for _, time in kernels)


def _delta_rule_layer(step: list[tuple[str, int]]) -> dict[str, float]:
    """Measure one layer, from one recurrence to the next. Spans that an attention layer lengthens are left out."""
    places = [place for place, (name, _) in enumerate(step) if _RECURRENCE.search(name)]
    if not (layers := [step[first:end] for first, end in pairwise(places)]):
        return {}
    launches = min(map(len, layers))
    time = median(_total(layer) for layer in layers if len(layer) == launches)
    return {"layer_us": round(time / 1e3, 1), "layer_launches": launches}


def busy_by_category(kernel_ms: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(_CATEGORIES, 0.0)
    for name, time in kernel_ms.items():
        totals[next(category for category, words in _CATEGORIES.items() if re.search(words, name.lower()))] += time
    return totals
