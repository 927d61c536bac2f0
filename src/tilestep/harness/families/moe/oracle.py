"""A slow, literal definition of the MoE. It shares no code with the operator, and changes no argument."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: gate * torch.sigmoid(gate) * up,
}


def _quantized(rows: Tensor) -> Tensor:
    """What is left of float64 rows after int8. The scaling is in fp32 by definition: it decides the ties."""
    single = rows.float()
    peak = single.abs().amax(1, keepdim=True)
    factor = (127 / peak.double()).float()
    steps = torch.where(factor.isfinite(), (single * factor).round(), 0)
    return steps.double() * peak.double() / 127


def _matrix(weights: Any, projection: str, index: int) -> Tensor:
    """Float and int8 weights are spelled out here. Any other format is defined by its own `dequantize`."""
    parts = weights._expert(projection, index)
    if weights.format == "int8":
        return parts[0].double() * parts[1].double().reshape(-1, 1)
    return parts[0].double() if weights.format == "float" else weights._format.dequantize(parts, torch.float64)


def _expert(x: Tensor, weights: Any, index: int, activation: str, limit: float | None) -> Tensor:
    def as_input(rows: Tensor) -> Tensor:
        return _quantized(rows) if weights.format == "int8" else rows.to(x.dtype).double()

    gate, up = (as_input(x.double()) @ _matrix(weights, "w13", index).t()).chunk(2, 1)
    if limit is not None:
        gate, up = gate.clamp(max=float(limit)), up.clamp(-float(limit), float(limit))
    return (as_input(_ACTIVATIONS[activation](gate, up)) @ _matrix(weights, "w2", index).t()).to(x.dtype).double()


def moe(
    x: Tensor,
    weights: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    shared: Any = None,
    swiglu_limit: float | None = None,
    activation: str = "silu",
) -> tuple[Tensor, Tensor]:
    """The float64 result and each expert's count. An expert's tokens are multiplied together, to read it once."""
    experts = len(weights.w13)
    local = range(experts) if expert_map is None else expert_map.tolist()
    active = [True] * len(x) if active_mask is None else active_mask.tolist()
    served: list[list[tuple[int, int]]] = [[] for _ in range(experts)]
    for token, ids in enumerate(topk_ids.tolist()):
        for slot, expert in enumerate(ids):
            if active[token] and 0 <= expert < len(local) and 0 <= local[expert] < experts:
                served[local[expert]].append((token, slot))
    out = torch.zeros_like(x, dtype=torch.float64)
    for index, routes in enumerate(served):
        if routes:
            tokens, slots = torch.tensor(routes, device=x.device).t()
            y = _expert(x[tokens], weights, index, activation, swiglu_limit)
            out.index_add_(0, tokens, y * topk_weights[tokens, slots, None].double())
    if shared is not None:
        chosen = torch.tensor(active, dtype=torch.bool, device=x.device)
        out[chosen] += _expert(x[chosen], shared, 0, activation, swiglu_limit)
    return out, torch.tensor([len(routes) for routes in served], device=x.device)
