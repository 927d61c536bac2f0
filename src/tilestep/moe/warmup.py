"""Compiling a MoE layer's kernels before serving starts."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, check_int
from tilestep.moe.api import moe_operator
from tilestep.moe.arguments import BlockCall, MoeCall, activation_dtype, check_weight_types
from tilestep.moe.block.api import block_operator
from tilestep.moe.router.api import route_operator
from tilestep.moe.router.arguments import RouteCall, check_router_type
from tilestep.moe.router.router import MAX_TOP_K, Router
from tilestep.moe.tiles import LARGEST_CLASS, size_class
from tilestep.moe.weights import ExpertWeights

_OPERATORS: dict[type, Any] = {MoeCall: moe_operator, BlockCall: block_operator, RouteCall: route_operator}
_BATCH = ("x", "topk_ids", "topk_weights", "active_mask", "padding_mask", "shared_weight", "out")


def plan_layer(
    weights: ExpertWeights,
    top_k: int | None,
    dtype: torch.dtype | None,
    max_tokens: int | None,
    expert_map: Tensor | None,
    shared: ExpertWeights | None,
    activation: str,
    router: Router | None,
    shared_gate: Tensor | None,
    static_weights: bool,
    backend: str | None,
) -> None:
    """`tilestep.warmup` for experts."""
    check_weight_types(weights, shared)
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    if dtype is None:
        dtype = activation_dtype(weights) or (shared and activation_dtype(shared)) or torch.bfloat16
    x = torch.empty((1, weights.hidden_size), dtype=dtype, device=weights.device)
    if router is not None:
        check_router_type(router)
        if router.top_k != top_k:
            raise ValueError(f"top_k is {top_k}; expected the router's, {router.top_k}")
        block = BlockCall(x, router, weights, shared, shared_gate, activation, None, expert_map, None, None, x, backend)
        plan_size_classes(block._replace(static_weights=static_weights), max_tokens)
        ids, topk_weights = (x.new_empty((1, top_k), dtype=each) for each in (torch.int32, torch.float32))
        plan_size_classes(RouteCall(x, router, None, ids, topk_weights, backend), max_tokens)
    elif shared_gate is not None:
        raise ValueError("shared_gate is given, but there is no router; pass router too")
    shared_dtypes: list[Any] = [None] if shared is None else [None, *FLOATS]
    for ids_dtype, weights_dtype, shared_dtype in itertools.product(INDICES, FLOATS, shared_dtypes):
        routes = x.new_empty((1, top_k), dtype=ids_dtype), x.new_empty((1, top_k), dtype=weights_dtype)
        factor = shared_dtype and x.new_empty(1, dtype=shared_dtype)
        call = MoeCall(x, weights, *routes, expert_map, None, shared, activation, None, None, x, backend, factor)
        plan_size_classes(call._replace(static_weights=static_weights), max_tokens)


def plan_size_classes(call: MoeCall | BlockCall | RouteCall, max_tokens: int | None) -> None:
    """Compile and plan for calls like this one, with any number of tokens up to `max_tokens`. Nothing is run."""
    largest = LARGEST_CLASS if max_tokens is None else size_class(max_tokens)
    batch = {name: getattr(call, name, None) for name in _BATCH}
    rows = {name: tensor.new_empty((1, *tensor.shape[1:])) for name, tensor in batch.items() if tensor is not None}
    for power in range(largest.bit_length()):
        resized: Any = {name: row.expand(2**power, *row.shape[1:]) for name, row in rows.items()}
        _OPERATORS[type(call)].find_plan(call._replace(**resized))
