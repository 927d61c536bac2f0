"""This module holds the arguments of `decode_attention`, and checks them."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    INDICES,
    MAX_COUNT,
    Unsupported,
    check_int,
    check_optional,
    check_positive,
    check_start_values,
    check_tensor,
    refuse_values,
)
from tilestep._core.sizes import exact

MAX_SEQUENCES, MAX_HEAD_SIZE = 256, 256
MAX_QUERIES = 64  # A sequence's new tokens, times the query heads that share a key head.
_MAX_LENGTH = 2**22  # So the tiles of all sequences can be counted in an int32.


class AttentionCall(NamedTuple):
    q: Tensor
    kv_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    max_query_len: int
    scale: float | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None


def check_attention(call: AttentionCall) -> None:
    q, cache = call.q, call.kv_cache
    check_tensor("q", q, FLOATS, ("tokens", "query heads x head size"))
    tokens, device = check_int("the number of tokens", q.shape[0], 0, MAX_COUNT), q.device
    check_tensor("kv_cache", cache, (q.dtype,), ("blocks", "heads", "block size", "2 x head size"), device=device)
    if cache.stride(3) != 1 or cache.shape[3] % 2 or 0 in cache.shape:
        raise Unsupported("kv_cache must not be empty, and each key with its value must be contiguous")
    width = cache.shape[1] * check_int("the head size", cache.shape[3] // 2, 1, MAX_HEAD_SIZE)
    if q.shape[1] % width or q.shape[1] == 0:
        raise Unsupported(f"q has {q.shape[1]} columns; expected a multiple of kv_cache's {width} key values")
    group = check_int("the number of query heads to a key head", exact(q.shape[1]) // width, 1, MAX_QUERIES)
    check_int("max_query_len", call.max_query_len, 1, MAX_QUERIES // group)
    check_tensor("seq_lens", call.seq_lens, INDICES, ("sequences",), device=device)
    sequences = check_int("the number of sequences", call.seq_lens.shape[0], 0, MAX_SEQUENCES)
    check_tensor("query_start_loc", call.query_start_loc, INDICES, (sequences + 1,), device=device)
    check_tensor("block_table", call.block_table, INDICES, (sequences, "blocks"), device=device)
    check_int("the width of block_table", call.block_table.shape[1], 1, _MAX_LENGTH // cache.shape[2])
    check_optional("out", call.out, (q.dtype,), (tokens, q.shape[1]), device=device)
    if call.scale is not None:
        check_positive("scale", call.scale)


def scale_of(call: AttentionCall) -> float:
    return (call.kv_cache.shape[3] // 2) ** -0.5 if call.scale is None else float(call.scale)


def check_attention_values(call: AttentionCall) -> None:
    (blocks, _, block_size, _), starts, table = call.kv_cache.shape, call.query_start_loc, call.block_table
    check_start_values(starts, len(call.q))
    new, most, capacity = starts.diff(), call.max_query_len, table.shape[1] * block_size
    refuse_values("the new tokens", new, new > most, f"at most max_query_len, {most}")
    lengths = call.seq_lens.where(new > 0, 0)
    refuse_values("seq_lens", lengths, (lengths < new) | (lengths > capacity), f"the new tokens, and up to {capacity}")
    used = table.new_ones(table.shape).cumsum(1).sub(1) * block_size < lengths[:, None]
    refuse_values("block_table", table, used & ((table < 0) | (table >= blocks)), f"0 to {blocks - 1}")
