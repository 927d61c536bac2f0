"""A card's busy time, from the spans of its kernels, and what that time goes to."""

import re
from collections.abc import Iterable, Mapping

_NAME_LENGTH = 96  # C++ templates have names of kilobytes.
# By a kernel's name, in lower case. The first match counts.
_CATEGORIES = {
    "experts": r"moe|router_|topk_?gating|topksoftmax|expert|act_and_mul|silu_and_mul|silu_mul|swiglu|humming|marlin",
    "delta rule and conv": r"gdn|delta|conv|chunk_|recurrent|mamba|selective|l2norm|layer_norm_fwd|solve_tril|_states_",
    "attention": r"attn|attention|flash(?!infer)|fmha|reshape_and_cache|rope|rotary|slot|block_table",
    "norms": r"norm|rsqrt",
    "quantising": r"quant|scale_1x128",
    # Libraries put these in other names too.
    "dense matmuls": r"linear_mat|gemm|gemv|nvjet|cutlass|cublas|splitk|scaled_mm",
    "other": r"",
}


def busy_by_kernel(spans: Iterable[tuple[int, int, str]]) -> dict[str, float]:
    """Milliseconds for each kernel's name, from (start, duration, name) in nanoseconds.

    Time in which kernels overlap goes to the one that started first, so the values add up to the union of the spans.
    """
    busy: dict[str, int] = {}
    covered = 0
    for start, duration, name in sorted(spans):
        name, end = name.removeprefix("void ")[:_NAME_LENGTH], start + duration
        busy[name] = busy.get(name, 0) + max(end - max(start, covered), 0)
        covered = max(covered, end)
    return {name: round(busy[name] / 1e6, 3) for name in sorted(busy, key=busy.__getitem__, reverse=True)}


def busy_by_category(kernel_ms: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(_CATEGORIES, 0.0)
    for name, time in kernel_ms.items():
        totals[next(category for category, words in _CATEGORIES.items() if re.search(words, name.lower()))] += time
    return totals
