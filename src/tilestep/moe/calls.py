"""The arguments of a MoE call, and what makes them valid."""

import math
from collections import namedtuple
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, MAX_COUNT, check_int, check_optional, check_tensor, refuse_values
from tilestep.moe.weights import BANKS, ExpertWeights

MAX_TOP_K = 32


class Moe(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    active_mask: Tensor | None
    swiglu_limit: float | None
    counts: Tensor | None
    backend: str | None
    out: Tensor | None
    weights: ExpertWeights
    shared: ExpertWeights | None

    @property
    def limit(self) -> float:
        return limit_value(self.swiglu_limit)


WEIGHT_FIELDS = (*BANKS, "table", "layouts")
_NO_WEIGHTS = (None,) * len(WEIGHT_FIELDS)
FLAT_FIELDS = (*Moe._fields[:-2], *WEIGHT_FIELDS, *(f"shared_{name}" for name in WEIGHT_FIELDS))
_Flat = namedtuple("_Flat", FLAT_FIELDS)  # type: ignore[misc]


def flatten(call: Moe) -> Any:
    """The call with its weights' tensors spelled out, as FLAT_FIELDS."""
    shared = _NO_WEIGHTS if call.shared is None else call.shared._operands()
    return tuple.__new__(_Flat, call[:-2] + call.weights._operands() + shared)


def check_weight_types(weights: object, shared: object) -> None:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"weights must be an ExpertWeights, got {type(weights).__name__}")
    if shared is not None and not isinstance(shared, ExpertWeights):
        raise TypeError(f"shared must be an ExpertWeights or None, got {type(shared).__name__}")
    if shared is not None and shared.num_experts != 1:
        raise ValueError(f"shared has {shared.num_experts} experts; expected one")


def limit_value(limit: float | None) -> float:
    """As the stages take it: infinity where no fp32 value can reach it."""
    return math.inf if limit is None or limit > torch.finfo(torch.float32).max else float(limit)


def check_limit(limit: object) -> None:
    if limit is None:
        return
    if isinstance(limit, bool) or not isinstance(limit, Real):
        raise TypeError(f"swiglu_limit must be a number or None, got {type(limit).__name__}")
    if not float(limit) > 0:
        raise ValueError(f"swiglu_limit is {limit}; expected a positive number, or None for no limit")


def check_experts(name: str, weights: ExpertWeights, x: Tensor) -> None:
    weights._check()
    check_serves(name, weights, x)


def check_serves(name: str, weights: ExpertWeights, x: Tensor) -> None:
    """Require `weights` to be able to serve x."""
    if weights.device != x.device:
        raise ValueError(f"{name} is on {weights.device}; expected {x.device}, where x is")
    if weights.hidden_size != x.shape[1]:
        raise ValueError(f"{name} has hidden size {weights.hidden_size}; expected {x.shape[1]}, as x has")
    if weights.dtype not in (torch.int8, x.dtype):
        raise TypeError(f"{name} has dtype {weights.dtype}; expected int8 or x's dtype, {x.dtype}")


def check_routes(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    active_mask: Tensor | None,
    names: tuple[str, str, str] = ("topk_ids", "topk_weights", "active_mask"),
) -> None:
    check_tensor("x", x, FLOATS, ("tokens", "hidden"))
    tokens, (ids_name, weights_name, mask_name) = x.shape[0], names
    check_tensor(ids_name, topk_ids, INDICES, (tokens, "top_k"), device=x.device)
    check_int(f"the top-k of {ids_name}", topk_ids.shape[1], 1, MAX_TOP_K)
    check_int(f"the number of routes in {ids_name}", topk_ids.numel(), 0, MAX_COUNT // 4)
    check_tensor(weights_name, topk_weights, FLOATS, topk_ids.shape, device=x.device)
    check_optional(mask_name, active_mask, (torch.bool,), (tokens,), device=x.device)


def check_moe(call: Moe) -> None:
    x = call.x
    check_routes(x, call.topk_ids, call.topk_weights, call.active_mask)
    check_experts("weights", call.weights, x)
    if call.shared is not None:
        check_experts("shared", call.shared, x)
    check_optional("expert_map", call.expert_map, INDICES, ("global experts",), device=x.device)
    check_optional("counts", call.counts, (torch.int64,), (call.weights.num_experts,), device=x.device)
    check_optional("out", call.out, (x.dtype,), x.shape, device=x.device)
    check_limit(call.swiglu_limit)


def check_moe_values(call: Moe) -> None:
    check_id_values(call.topk_ids, call.weights.num_experts, "expert_map", call.expert_map, call.active_mask)


def check_id_values(ids: Tensor, experts: int, map_name: str, mapping: Tensor | None, mask: Tensor | None) -> None:
    if mapping is not None:
        refuse_values(map_name, mapping, mapping >= experts, f"an expert below {experts}, or -1")
        experts = mapping.shape[0]
    wrong = ids >= experts if mask is None else (ids >= experts) & mask[:, None]
    refuse_values("topk_ids", ids, wrong, f"an expert below {experts}, or a negative id for no route")
