"""`route` runs a router alone."""

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import kernel_target
from tilestep.moe.router import torch_backend
from tilestep.moe.router.arguments import RouteCall, check_routable, check_router_type
from tilestep.moe.router.router import Router


def route(
    x: Tensor, router: Router, *, active_mask: Tensor | None = None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Choose the experts of each token of x, [tokens, hidden], by the rule that `Router` describes.

    Returns topk_ids in int32 and topk_weights in fp32, both [tokens, top_k], with the best expert first. A token whose
    `active_mask` is false gets ids of -1 and weights of 0. Any other that has a NaN score gets ids 0 to top_k - 1 and
    NaN weights, so that its experts' result is NaN too.
    """
    check_router_type(router)
    return _operator(RouteCall(x, router, active_mask, backend))


def _new_ids(call: RouteCall) -> Tensor:
    return call.x.new_empty((call.x.size(0), call.router.top_k), dtype=torch.int32)


def _new_weights(call: RouteCall) -> Tensor:
    return call.x.new_empty((call.x.size(0), call.router.top_k), dtype=torch.float32)


def _plan(call: RouteCall) -> Implementation:
    if (target := kernel_target(call.backend, call.x.device)) is None:
        return _run_in_torch
    if not has_fast_rows(call.x):
        return _run_packed
    from tilestep.moe.router.stages import plan

    return plan(call, target)


def _run_in_torch(call: RouteCall) -> None:
    ids, weights = torch_backend.route(call.x, call.router, call.active_mask)
    call.topk_ids.copy_(ids)
    call.topk_weights.copy_(weights)


@torch.no_grad()
def _run_packed(call: RouteCall) -> None:
    _operator(call._replace(x=packed_like(call.x).copy_(call.x)))


_operator = Operator(
    RouteCall,
    name="route",
    check=lambda call: check_routable(call.x, call.router, call.active_mask),
    plan=_plan,
    varying=("x", "active_mask", "topk_ids", "topk_weights"),
    outputs={"topk_ids": _new_ids, "topk_weights": _new_weights},
)
