"""This module holds the arguments of `fused_moe` and `moe_block`, and checks them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    INDICES,
    MAX_COUNT,
    Shape,
    Unsupported,
    UnsupportedType,
    check_flag,
    check_int,
    check_optional,
    check_tensor,
    refuse_values,
)
from tilestep.moe.activations import Activation
from tilestep.moe.router.arguments import check_routable
from tilestep.moe.router.router import MAX_TOP_K, Router
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.banks import first_of


class MoeCall(NamedTuple):
    x: Tensor
    weights: ExpertWeights
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    active_mask: Tensor | None
    shared: ExpertWeights | None
    activation_name: str
    swiglu_limit: float | None
    counts: Tensor | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None
    shared_weight: Tensor | None = None
    static_weights: bool = False

    @property
    def activation(self) -> Activation:
        return Activation.of(self.activation_name, self.swiglu_limit)


class BlockCall(NamedTuple):
    x: Tensor
    router: Router
    weights: ExpertWeights
    shared: ExpertWeights | None
    shared_gate: Tensor | None
    activation_name: str
    swiglu_limit: float | None
    expert_map: Tensor | None
    active_mask: Tensor | None
    counts: Tensor | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None
    padding_mask: Tensor | None
    static_weights: bool

    @property
    def activation(self) -> Activation:
        return Activation.of(self.activation_name, self.swiglu_limit)

    def routed(self, topk_ids: Tensor, topk_weights: Tensor, shared_weight: Tensor | None) -> MoeCall:
        """Return the call that is left once the router and the gate have run."""
        kept = {name: value for name, value in self._asdict().items() if name in MoeCall._fields}
        return MoeCall(topk_ids=topk_ids, topk_weights=topk_weights, shared_weight=shared_weight, **kept)


def check_weight_types(weights: object, shared: object) -> None:
    if not isinstance(weights, ExpertWeights):
        raise UnsupportedType(f"weights must be an ExpertWeights, got {type(weights).__name__}")
    if shared is not None and not isinstance(shared, ExpertWeights):
        raise UnsupportedType(f"shared must be an ExpertWeights or None, got {type(shared).__name__}")
    if shared is not None and shared.num_experts != 1:
        raise Unsupported(f"shared has {shared.num_experts} experts; expected one")


def check_experts(name: str, weights: ExpertWeights, x: Tensor) -> None:
    weights._check()
    check_serves(name, weights, x)


def activation_dtype(weights: ExpertWeights) -> torch.dtype | None:
    """Return the dtype that these weights require of x, if they require one."""
    return weights._format.activation_dtype(first_of(weights.w13))


def check_serves(name: str, weights: ExpertWeights, x: Tensor) -> None:
    """Require `weights` to be able to serve x."""
    if weights.device != x.device:
        raise Unsupported(f"{name} is on {weights.device}; expected {x.device}, where x is")
    if weights.hidden_size != x.shape[1]:
        raise Unsupported(f"{name} has hidden size {weights.hidden_size}; expected {x.shape[1]}, as x has")
    if (needed := activation_dtype(weights)) not in (None, x.dtype):
        raise UnsupportedType(f"{name} has dtype {needed}; expected quantised weights or x's dtype, {x.dtype}")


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


def check_moe(call: MoeCall) -> None:
    x = call.x
    check_routes(x, call.topk_ids, call.topk_weights, call.active_mask)
    _check_layer(call)
    _check_shared_factor(call, "shared_weight", (x.shape[0],), (x.shape[0], 1))


def check_block(call: BlockCall) -> None:
    check_routable(call.x, call.router, call.active_mask)
    x, experts = call.x, call.router.num_experts
    _check_layer(call)
    if call.padding_mask is not None and call.active_mask is not None:
        raise Unsupported("padding_mask and active_mask are both given; pass one of them")
    check_optional("padding_mask", call.padding_mask, (torch.bool,), (x.shape[0],), device=x.device)
    check_optional("expert_map", call.expert_map, INDICES, (experts,))
    if call.expert_map is None and call.weights.num_experts != experts:
        raise Unsupported(
            f"weights has {call.weights.num_experts} experts and router has {experts}; "
            "expected as many, or an expert_map"
        )
    _check_shared_factor(call, "shared_gate", (x.shape[1],), (1, x.shape[1]))


def _check_layer(call: MoeCall | BlockCall) -> None:
    x = call.x
    check_experts("weights", call.weights, x)
    if call.shared is not None:
        check_experts("shared", call.shared, x)
    check_optional("expert_map", call.expert_map, INDICES, ("global experts",), device=x.device)
    check_optional("counts", call.counts, (torch.int64,), (call.weights.num_experts,), device=x.device)
    check_optional("out", call.out, (x.dtype,), x.shape, device=x.device)
    check_activation(call.activation, call.weights, call.shared)
    check_flag("static_weights", call.static_weights)


def _check_shared_factor(call: MoeCall | BlockCall, name: str, *shapes: Shape) -> None:
    if getattr(call, name) is not None and call.shared is None:
        raise Unsupported(f"{name} is given, but there is no shared expert; pass shared too")
    check_optional(name, getattr(call, name), FLOATS, *shapes, device=call.x.device)


def check_activation(activation: Activation, weights: ExpertWeights, shared: ExpertWeights | None) -> None:
    activation.check_serves("weights", weights.gated)
    if shared is not None:
        activation.check_serves("shared", shared.gated)


def check_moe_values(call: MoeCall) -> None:
    check_id_values(call.topk_ids, call.weights.num_experts, "expert_map", call.expert_map, call.active_mask)


def check_block_values(call: BlockCall) -> None:
    if call.expert_map is not None:
        check_map_values("expert_map", call.expert_map, call.weights.num_experts)


def check_map_values(name: str, mapping: Tensor, experts: int) -> None:
    refuse_values(name, mapping, mapping >= experts, f"an expert below {experts}, or -1")


def check_id_values(ids: Tensor, experts: int, map_name: str, mapping: Tensor | None, mask: Tensor | None) -> None:
    if mapping is not None:
        check_map_values(map_name, mapping, experts)
        experts = mapping.shape[0]
    wrong = ids >= experts if mask is None else (ids >= experts) & mask[:, None]
    refuse_values("topk_ids", ids, wrong, f"an expert below {experts}, or a negative id for no route")
