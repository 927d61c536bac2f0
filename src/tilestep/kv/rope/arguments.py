"""This module holds the arguments of `qk_norm_rope`, and checks them."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    INDICES,
    MAX_COUNT,
    Unsupported,
    check_flag,
    check_int,
    check_positive,
    check_tensor,
    refuse_values,
)

MAX_HEAD_SIZE = 512


class RopeCall(NamedTuple):
    qkv: Tensor
    q_weight: Tensor
    k_weight: Tensor
    cos_sin: Tensor
    positions: Tensor
    kv_cache: Tensor
    slots: Tensor
    eps: float
    gemma: bool
    height_pairs: int  # Of the rotated pairs, this many follow the second row of `positions`.
    width_pairs: int
    q: Any  # These two are tensors, or None until the operator allocates them.
    gate: Any
    backend: str | None


def q_width(call: RopeCall) -> int:
    """The values of all of a token's query heads. As a property, torch 2.7 could not trace it."""
    return (call.qkv.size(1) - call.kv_cache.size(1) * call.kv_cache.size(3)) // 2


def check_rope(call: RopeCall) -> None:
    qkv, cache = call.qkv, call.kv_cache
    check_tensor("qkv", qkv, FLOATS, ("tokens", "projected"))
    tokens, device = check_int("the number of tokens", qkv.shape[0], 0, MAX_COUNT), qkv.device
    check_tensor("q_weight", call.q_weight, FLOATS, ("head size",), device=device)
    size = check_int("the head size", call.q_weight.shape[0], 2, MAX_HEAD_SIZE)
    check_tensor("k_weight", call.k_weight, (call.q_weight.dtype,), (size,), device=device)
    check_tensor("kv_cache", cache, (qkv.dtype,), ("blocks", "heads", "block size", 2 * size), device=device)
    if cache.stride(3) != 1 or cache.shape[2] < 1:
        raise Unsupported("kv_cache must have contiguous heads, and blocks of at least one token")
    if qkv.shape[1] % (2 * size) or qkv.shape[1] <= cache.shape[1] * 2 * size:
        raise Unsupported(
            f"qkv has {qkv.shape[1]} columns; expected {2 * size} for each query head and its gate, and then as many "
            f"for each of kv_cache's {cache.shape[1]} heads"
        )
    check_tensor("cos_sin", call.cos_sin, FLOATS, ("positions", "rotated"), device=device)
    check_int("the number of rows of cos_sin", call.cos_sin.shape[0], 1)
    if check_int("the width of cos_sin", call.cos_sin.shape[1], 2, size) % 2:
        raise Unsupported(f"cos_sin has {call.cos_sin.shape[1]} columns; expected as many sines as cosines")
    check_tensor("positions", call.positions, INDICES, (tokens,), (3, tokens), device=device)
    check_tensor("slots", call.slots, INDICES, ("tokens",), device=device)
    check_int("the number of slots", call.slots.shape[0], 0, tokens)
    check_flag("gemma", call.gemma)
    check_positive("eps", call.eps)


def check_rope_values(call: RopeCall) -> None:
    rows, capacity = call.cos_sin.shape[0], call.kv_cache.shape[0] * call.kv_cache.shape[2]
    refuse_values("positions", call.positions, (call.positions < 0) | (call.positions >= rows), f"0 to {rows - 1}")
    refuse_values("slots", call.slots, call.slots >= capacity, f"a slot below {capacity}, or -1 for padding")
