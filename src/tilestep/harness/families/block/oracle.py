"""A slow, literal definition of the router and the block. It shares no code with the operators."""

from itertools import pairwise
from math import inf, isnan, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.harness.families.moe import oracle


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    margins: Tensor  # For each token, the smallest relative gap between two values whose order decides its ids.


def route(x: Tensor, router: Any, active_mask: Tensor | None = None) -> Routing:
    logits = x.double() @ router.weight.double().t() + (0 if router.bias is None else router.bias.double())
    scores = logits.softmax(1) if router.scoring == "softmax" else logits.sigmoid()
    choices = scores + (0 if router.correction_bias is None else router.correction_bias.double())
    active = [True] * len(x) if active_mask is None else active_mask.tolist()
    chosen = [
        _choose(row, router) if is_active else ([-1] * router.top_k, inf)
        for row, is_active in zip(choices.tolist(), active, strict=True)
    ]
    ids = torch.tensor([ids for ids, _ in chosen], dtype=torch.int64, device=x.device).reshape(-1, router.top_k)
    weights = scores.gather(1, ids.clamp(min=0))
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights[choices.isnan().any(1)] = nan
    margins = torch.tensor([margin for _, margin in chosen], device=x.device)
    return Routing(ids, torch.where(ids >= 0, weights * router.scale, 0), margins)


def _choose(choices: list[float], router: Any) -> tuple[list[int], float]:
    if any(map(isnan, choices)):
        return list(range(router.top_k)), inf
    size, counted = len(choices) // router.num_groups, 1 if router.correction_bias is None else 2
    groups = [range(first, first + size) for first in range(0, len(choices), size)]
    group_scores = {index: sum(sorted(choices[e] for e in group)[-counted:]) for index, group in enumerate(groups)}
    kept, group_margin = _best(group_scores, router.topk_groups)
    ids, margin = _best({expert: choices[expert] for index in kept for expert in groups[index]}, router.top_k)
    return ids, min(margin, group_margin)


def _best(values: dict[int, float], count: int) -> tuple[list[int], float]:
    ranked = sorted(values, key=lambda index: (-values[index], index))[: count + 1]
    gaps = [(values[a] - values[b]) / (abs(values[a]) + 1e-30) for a, b in pairwise(ranked)]
    return ranked[:count], min(gaps, default=inf)


def block(x: Tensor, router: Any, shared_gate: Tensor | None = None, **layer: Any) -> tuple[Tensor, Tensor]:
    """The float64 result and each expert's count."""
    ids, weights, _ = route(x, router, layer.get("active_mask"))
    shared_weight = None if shared_gate is None else (x.double() @ shared_gate.double().flatten()).sigmoid()
    return oracle.moe(x, topk_ids=ids, topk_weights=weights, shared_weight=shared_weight, **layer)
