"""Compiling a MoE layer's kernels before serving starts."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, check_int
from tilestep.moe.api import moe_operator
from tilestep.moe.arguments import MAX_TOP_K, MoeCall, activation_dtype, check_weight_types
from tilestep.moe.tiles import LARGEST_CLASS, size_class
from tilestep.moe.weights import ExpertWeights


def warmup(
    weights: ExpertWeights,
    top_k: int,
    *,
    dtype: torch.dtype | None = None,
    max_tokens: int | None = None,
    expert_map: Tensor | None = None,
    shared: ExpertWeights | None = None,
    activation: str = "silu",
    backend: str | None = None,
) -> None:
    """Compile every kernel that `fused_moe` can need for layers like this one, at up to `max_tokens` (default: any).

    `dtype` is x's: by default that of float weights, and bf16 for others. Nothing is run or written.
    The conv and slot operators need no warm-up beyond one call, which compiles all their variants.
    """
    check_weight_types(weights, shared)
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    if max_tokens is not None:
        max_tokens = check_int("max_tokens", max_tokens, 0)
    if dtype is None:
        dtype = activation_dtype(weights) or (shared and activation_dtype(shared)) or torch.bfloat16
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected torch.float32, torch.float16 or torch.bfloat16")
    x = torch.empty((1, weights.hidden_size), dtype=dtype, device=weights.device)
    dtypes: list[Any] = [*itertools.product(INDICES, FLOATS, [None])]
    if shared is not None:  # No kernel reads both the ids and `shared_weight`.
        dtypes += itertools.product(INDICES[:1], FLOATS, FLOATS)
    for ids_dtype, weights_dtype, shared_dtype in dtypes:
        routes = x.new_empty((1, top_k), dtype=ids_dtype), x.new_empty((1, top_k), dtype=weights_dtype)
        factor = shared_dtype and x.new_empty(1, dtype=shared_dtype)
        call = MoeCall(x, weights, *routes, expert_map, None, shared, activation, None, None, x, backend, factor)
        plan_size_classes(call, max_tokens)


def plan_size_classes(call: MoeCall, max_tokens: int | None) -> None:
    """Compile and plan for calls like this one, with any number of tokens up to `max_tokens`. Nothing is run."""
    largest = LARGEST_CLASS if max_tokens is None else size_class(max_tokens)
    batch = {
        name: getattr(call, name) for name in ("x", "topk_ids", "topk_weights", "active_mask", "shared_weight", "out")
    }
    rows = {name: tensor.new_empty((1, *tensor.shape[1:])) for name, tensor in batch.items() if tensor is not None}
    for power in range(largest.bit_length()):
        resized: Any = {name: row.expand(2**power, *row.shape[1:]) for name, row in rows.items()}
        moe_operator.find_plan(call._replace(**resized))
