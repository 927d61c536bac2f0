"""The arguments of `route`, and what makes them valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, MAX_COUNT, check_int, check_optional, check_tensor
from tilestep.moe.router.router import Router


class RouteCall(NamedTuple):
    x: Tensor
    router: Router
    active_mask: Tensor | None
    topk_ids: Tensor  # This and the next are None from the caller, until the operator allocates them.
    topk_weights: Tensor
    backend: str | None


def check_router_type(router: object) -> None:
    if not isinstance(router, Router):
        raise TypeError(f"router must be a Router, got {type(router).__name__}")


def check_routable(x: Tensor, router: Router, active_mask: Tensor | None) -> None:
    check_tensor("x", x, FLOATS, ("tokens", "hidden"))
    router._check()
    if router.device != x.device:
        raise ValueError(f"router is on {router.device}; expected {x.device}, where x is")
    if router.hidden_size != x.shape[1]:
        raise ValueError(f"router has hidden size {router.hidden_size}; expected {x.shape[1]}, as x has")
    check_int("the number of routes", x.shape[0] * router.top_k, 0, MAX_COUNT // 4)
    check_optional("active_mask", active_mask, (torch.bool,), (x.shape[0],), device=x.device)
