"""`fused_moe` runs a layer's experts on tokens that are already routed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import kernel_target
from tilestep.moe import torch_backend
from tilestep.moe.arguments import BlockCall, MoeCall, check_moe, check_moe_values, check_weight_types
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
    shared_weight: Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Run each token through its experts, and sum the results in route order.

    x is [tokens, hidden]; topk_ids and topk_weights are [tokens, top_k]. With int8 or FP8 weights, activations are
    quantised too. With int8 ones, a token's result has the same bits in any batch.

    A route adds nothing if its id is negative, out of range, or mapped to -1 by `expert_map` (global id to local id).
    A token whose `active_mask` is false gives zeros. `shared` is one more expert, for every active token, whose
    result is multiplied by `shared_weight`, [tokens], or by 1. `activation` is "silu", "gelu", "gelu_tanh", "relu2" or
    "swigluoai", and `swiglu_limit` caps the gate and clamps up. `counts`, int64 [experts], is overwritten with the
    number of routes that each expert served. Returns [tokens, hidden] in x's dtype; `out=x` works in place.

    `static_weights` promises that no kernel which may still be running writes `weights` or `shared`. On a GPU the call
    can then start while the kernel before it ends.
    """
    check_weight_types(weights, shared)
    return _operator(MoeCall(
        x=x, weights=weights, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map,
        active_mask=active_mask, shared=shared, shared_weight=shared_weight, activation_name=activation,
        swiglu_limit=swiglu_limit, counts=counts, out=out, static_weights=static_weights, backend=backend,
    ))  # fmt: skip


def _plan(call: MoeCall) -> Implementation:
    if (target := kernel_target(call.backend, call.x.device)) is None:
        return torch_backend.fused_moe
    if not (has_fast_rows(call.x) and has_fast_rows(call.out)):
        return partial(run_packed, _operator)
    from tilestep.moe.launcher import plan_moe  # It imports Triton.

    return plan_moe(call, target)


@torch.no_grad()
def run_packed(operator: Operator[Any], call: MoeCall | BlockCall) -> None:
    """Activations in an odd layout pass through a packed copy, so that a layer needs only one set of kernels."""
    packed = packed_like(call.x).copy_(call.x)
    call.out.detach().copy_(operator(call._replace(x=packed, out=packed)))


_operator = Operator(
    MoeCall,
    name="fused_moe",
    check=check_moe,
    check_values=check_moe_values,
    plan=_plan,
    varying=("x", "topk_ids", "topk_weights", "active_mask", "shared_weight", "out"),
    outputs={"out": lambda call: packed_like(call.x)},
    mutated=("counts", "out"),
    in_place=("out", "x"),
)
