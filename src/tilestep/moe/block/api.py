"""`moe_block` runs a whole MoE block in one call."""

from functools import partial

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import kernel_target
from tilestep.moe import torch_backend
from tilestep.moe.api import run_packed
from tilestep.moe.arguments import BlockCall, check_block, check_block_values, check_weight_types
from tilestep.moe.router import torch_backend as torch_router
from tilestep.moe.router.arguments import check_router_type
from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights


def moe_block(
    x: Tensor,
    router: Router,
    weights: ExpertWeights,
    *,
    shared: ExpertWeights | None = None,
    shared_gate: Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Run `route` and then `fused_moe`, in fewer launches: on a GPU, four for up to 8 tokens.

    The shared expert's result is multiplied by sigmoid(x . shared_gate), where `shared_gate` is [hidden] or
    [1, hidden], or by 1 if that is None. `expert_map` has an entry for each of the router's experts. An engine that
    marks its padding can pass `padding_mask` in place of `active_mask`: a token for which it is true is not routed, and
    gets only the shared expert. The other arguments, and the result, are those of `fused_moe`.
    """
    check_router_type(router)
    check_weight_types(weights, shared)
    return _operator(BlockCall(
        x=x, router=router, weights=weights, shared=shared, shared_gate=shared_gate, activation_name=activation,
        swiglu_limit=swiglu_limit, expert_map=expert_map, active_mask=active_mask, padding_mask=padding_mask,
        counts=counts, out=out, static_weights=static_weights, backend=backend,
    ))  # fmt: skip


def _plan(call: BlockCall) -> Implementation:
    if (target := kernel_target(call.backend, call.x.device)) is None:
        return run_in_torch
    if not (has_fast_rows(call.x) and has_fast_rows(call.out)):
        return partial(run_packed, _operator)
    from tilestep.moe.launcher import plan_block  # It imports Triton.

    return plan_block(call, target)


@torch.no_grad()
def run_in_torch(call: BlockCall) -> None:
    gate, active = call.shared_gate, call.active_mask if call.padding_mask is None else ~call.padding_mask
    shared_weight = None if gate is None else torch_router.project(call.x, gate.reshape(1, -1)).sigmoid_()
    torch_backend.fused_moe(call.routed(*torch_router.route(call.x, call.router, active), shared_weight))


_operator = Operator(
    BlockCall,
    name="moe_block",
    check=check_block,
    check_values=check_block_values,
    plan=_plan,
    varying=("x", "active_mask", "padding_mask", "out"),
    outputs={"out": lambda call: packed_like(call.x)},
    mutated=("counts", "out"),
    in_place=("out", "x"),
)
