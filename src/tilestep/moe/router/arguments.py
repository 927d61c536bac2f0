"""This module holds the arguments of `route`, and checks them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    MAX_COUNT,
    Unsupported,
    UnsupportedType,
    check_int,
    check_optional,
    check_tensor,
)
from tilestep.moe.router.router import Router


class RouteCall(NamedTuple):
    x: Tensor
    router: Router
    active_mask: Tensor | None
    backend: str | None
    topk_ids: Any = None  # The operator allocates this tensor and the next.
    topk_weights: Any = None


def check_router_type(router: object) -> None:
    if not isinstance(router, Router):
        raise UnsupportedType(f"router must be a Router, got {type(router).__name__}")


def check_routable(x: Tensor, router: Router, active_mask: Tensor | None) -> None:
    check_tensor("x", x, FLOATS, ("tokens", "hidden"))
    router._check()
    if router.device != x.device:
        raise Unsupported(f"router is on {router.device}; expected {x.device}, where x is")
    if router.hidden_size != x.shape[1]:
        raise Unsupported(f"router has hidden size {router.hidden_size}; expected {x.shape[1]}, as x has")
    check_int("the number of routes", x.shape[0] * router.top_k, 0, MAX_COUNT // 4)
    check_optional("active_mask", active_mask, (torch.bool,), (x.shape[0],), device=x.device)
