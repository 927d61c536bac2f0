"""Warming up compiles a MoE layer's kernels before serving starts."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, check_int
from tilestep._runtime.operator import planning
from tilestep.moe.api import fused_moe
from tilestep.moe.arguments import activation_dtype, check_weight_types
from tilestep.moe.block.api import moe_block
from tilestep.moe.router.api import route
from tilestep.moe.router.arguments import check_router_type
from tilestep.moe.router.router import MAX_TOP_K, Router
from tilestep.moe.tiles import LARGEST_CLASS, size_class
from tilestep.moe.weights import ExpertWeights


def plan_layer(
    weights: ExpertWeights,
    *,
    top_k: int | None,
    dtype: torch.dtype | None,
    max_tokens: int | None,
    router: Router | None,
    shared_gate: Tensor | None,
    shared: ExpertWeights | None,
    backend: str | None,
    **options: Any,
) -> None:
    """Do `tilestep.warmup` for experts. `options` are further keywords of `fused_moe` and `moe_block`."""
    check_weight_types(weights, shared)
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    if dtype is None:
        dtype = activation_dtype(weights) or (shared and activation_dtype(shared)) or torch.bfloat16
    x = torch.empty((1, weights.hidden_size), dtype=dtype, device=weights.device)
    options.update(weights=weights, shared=shared, backend=backend)
    if router is not None:
        check_router_type(router)
        if router.top_k != top_k:
            raise ValueError(f"top_k is {top_k}; expected the router's, {router.top_k}")
        plan_size_classes(partial(moe_block, router=router, shared_gate=shared_gate, **options), max_tokens, x=x, out=x)
        plan_size_classes(partial(route, router=router, backend=backend), max_tokens, x=x)
    elif shared_gate is not None:
        raise ValueError("shared_gate is given, but there is no router; pass router too")
    shared_dtypes: list[Any] = [None] if shared is None else [None, *FLOATS]
    for ids_dtype, weights_dtype, shared_dtype in itertools.product(INDICES, FLOATS, shared_dtypes):
        plan_size_classes(
            partial(fused_moe, **options), max_tokens, x=x, out=x, topk_ids=x.new_empty((1, top_k), dtype=ids_dtype),
            topk_weights=x.new_empty((1, top_k), dtype=weights_dtype),
            shared_weight=shared_dtype and x.new_empty(1, dtype=shared_dtype),
        )  # fmt: skip


def plan_size_classes(operator: Callable[..., object], max_tokens: int | None, **batch: Tensor | None) -> None:
    """Plan `operator(**batch)` for any number of tokens up to `max_tokens`. Each tensor has a row for each token."""
    largest = LARGEST_CLASS if max_tokens is None else size_class(max_tokens)
    rows = {name: tensor.new_empty((1, *tensor.shape[1:])) for name, tensor in batch.items() if tensor is not None}
    with planning():
        for power in range(largest.bit_length()):
            operator(**{name: row.expand(2**power, *row.shape[1:]) for name, row in rows.items()})
