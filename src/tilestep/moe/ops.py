"""The public MoE function."""

from typing import Any

import torch
from torch import Tensor

from tilestep._core.operator import Operator, Run, register
from tilestep._core.target import kernel_target
from tilestep.moe import pytorch
from tilestep.moe.calls import Moe, check_moe, check_moe_values, check_weight_types, flatten
from tilestep.moe.weights import ExpertWeights


def fused_moe(
    x: Tensor,
    weights: ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    shared: ExpertWeights | None = None,
    swiglu_limit: float | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Run each token through its SwiGLU experts, and sum the results in route order.

    x is [tokens, hidden]; topk_ids and topk_weights are [tokens, top_k]. With int8 weights, activations are quantised
    per token, and a token's result has the same bits in any batch.

    A route adds nothing if its id is negative, out of range, or mapped to -1 by `expert_map` (global id to local id).
    A token whose `active_mask` is false gives zeros. `shared` is one more expert, for every active token, with
    weight 1. `swiglu_limit` caps the gate and clamps up. `counts`, int64 [experts], is overwritten with the number
    of routes that each expert served. Returns [tokens, hidden] in x's dtype; `out=x` works in place.
    """
    check_weight_types(weights, shared)
    call = Moe(x, topk_ids, topk_weights, expert_map, active_mask, swiglu_limit, counts, backend, out, weights, shared)
    if torch.compiler.is_compiling():
        out = _allocate(call) if out is None else out
        _moe_op(*tuple(call)[:-3], out, *weights._pack(), *(([], [], None) if shared is None else shared._pack()))
        return out
    return _moe(call)


def _allocate(call: Moe) -> Tensor:
    return torch.empty_like(call.x, memory_format=torch.contiguous_format)


def _prepare(call: Moe, out: Tensor) -> Run:
    target = kernel_target(call.backend, call.x.device)
    if target is None:
        return pytorch.fused_moe
    from tilestep.moe import launchers

    return launchers.plan(call, out, target)


def _from_op(*arguments: Any) -> None:
    weights = ExpertWeights._unpack(*arguments[-6:-3])
    shared = ExpertWeights._unpack(*arguments[-3:]) if arguments[-3] else None
    _moe(Moe._make((*arguments[:-6], weights, shared)))


_moe = Operator(check_moe, check_moe_values, _allocate, _prepare, ("out", "counts"), ("out", "x"), flatten)
_moe_op = register(
    "fused_moe",
    "Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? expert_map, Tensor? active_mask, float? swiglu_limit, "
    "Tensor(a!)? counts, str? backend, Tensor(b!) out, Tensor[] weights, SymInt[] layouts, Tensor? table, "
    "Tensor[] shared, SymInt[] shared_layouts, Tensor? shared_table",
    _from_op,
)
