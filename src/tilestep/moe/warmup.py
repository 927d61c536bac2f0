"""Compiling a MoE layer's kernels before serving starts."""

import itertools

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, check_int
from tilestep._core.target import kernel_target
from tilestep.moe.calls import MAX_TOP_K, Moe, check_moe, check_weight_types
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
    backend: str | None = None,
) -> None:
    """Compile every kernel that `fused_moe` can need for layers like this one, at up to `max_tokens` (default: any).

    `dtype` is x's: by default that of float weights, and bf16 for int8 ones. Nothing is run or written.
    The conv and slot operators need no warm-up beyond one call, which compiles all their variants.
    """
    check_weight_types(weights, shared)
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    largest = LARGEST_CLASS if max_tokens is None else size_class(check_int("max_tokens", max_tokens, 0))
    if dtype is None:
        dtype = next((w.dtype for w in (weights, shared) if w is not None and not w.quantized), torch.bfloat16)
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected torch.float32, torch.float16 or torch.bfloat16")
    target = kernel_target(backend, weights.device)

    def example(tokens: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((1, columns), dtype=dtype, device=weights.device).expand(tokens, columns)

    for power, ids_dtype, factor_dtype in itertools.product(range(largest.bit_length()), INDICES, FLOATS):
        x = example(2**power, weights.hidden_size, dtype)
        ids, factors = example(2**power, top_k, ids_dtype), example(2**power, top_k, factor_dtype)
        call = Moe(x, ids, factors, expert_map, None, None, None, backend, None, weights, shared)
        check_moe(call)
        if target is None:
            return
        from tilestep._core.programs import build_program
        from tilestep.moe.launchers import build_chain

        build_program(target, build_chain(call, x, x, target).launches)
