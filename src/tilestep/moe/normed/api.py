"""`norm_moe_block` runs the second half of a decoder layer in one call."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import gpu_target
from tilestep.moe.arguments import check_block_values, check_weight_types
from tilestep.moe.block.api import run_in_torch
from tilestep.moe.normed.arguments import NormBlockCall, check_norm_block
from tilestep.moe.router.arguments import check_router_type
from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights


def norm_moe_block(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    router: Router,
    weights: ExpertWeights,
    *,
    eps: float = 1e-6,
    gemma: bool = False,
    shared: ExpertWeights | None = None,
    shared_gate: Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    padding_mask: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `add_rms_norm` and then `moe_block`, and return the block's result and x + residual.

    On a GPU one launch adds and normalises. For up to 8 tokens it also computes the router's logits, and for more it
    quantises the tokens and weighs them for the shared expert.
    """
    check_router_type(router)
    check_weight_types(weights, shared)
    return _operator(NormBlockCall(
        x=x, residual=residual, norm_weight=norm_weight, eps=eps, gemma=gemma, router=router, weights=weights,
        shared=shared, shared_gate=shared_gate, activation_name=activation, swiglu_limit=swiglu_limit,
        expert_map=expert_map, padding_mask=padding_mask, out=out, residual_out=residual_out,
        backend=backend, static_weights=static_weights,
    ))  # fmt: skip


def _plan(call: NormBlockCall) -> Implementation:
    if (target := gpu_target("norm_moe_block", call.backend, call.x.device)) is None:
        return _run_in_torch
    if not all(map(has_fast_rows, (call.x, call.residual, call.out, call.residual_out))):
        return _run_packed
    from tilestep.moe.normed.launcher import plan  # It imports Triton.

    return plan(call, target)


@torch.no_grad()
def _run_in_torch(call: NormBlockCall) -> None:
    total = torch.add(call.x, call.residual, out=call.residual_out.detach())
    weight = call.norm_weight.float() + bool(call.gemma)
    run_in_torch(call.block(F.rms_norm(total.float(), weight.shape, weight, call.eps).to(total.dtype)))


@torch.no_grad()
def _run_packed(call: NormBlockCall) -> None:
    """Activations in an odd layout pass through packed copies, so that a layer needs only one set of kernels."""
    x, residual = (packed_like(rows).copy_(rows) for rows in (call.x, call.residual))
    out, total = _operator(call._replace(x=x, residual=residual, out=None, residual_out=None))
    call.out.detach().copy_(out)
    call.residual_out.detach().copy_(total)


_operator = Operator(
    NormBlockCall,
    name="norm_moe_block",
    check=check_norm_block,
    check_values=lambda call: check_block_values(call.block(call.x)),
    plan=_plan,
    varying=("x", "residual", "padding_mask", "out", "residual_out"),
    outputs={"out": lambda call: packed_like(call.x), "residual_out": lambda call: packed_like(call.x)},
    mutated=("out", "residual_out"),
)
