"""A slow, literal definition of `qk_norm_rope`. It shares no code with the operator."""

from collections.abc import Sequence

import torch
from torch import Tensor


def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    eps: float = 1e-6,
    gemma: bool = False,
    mrope_section: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """In float64: the queries, the gates, and the cache afterwards."""
    size, pairs, (_, kv_heads, block_size, _) = len(q_weight), cos_sin.shape[1] // 2, kv_cache.shape
    heads = qkv.double().reshape(len(qkv), qkv.shape[1] // size, size)
    query_end = heads.shape[1] - 2 * kv_heads

    def turned(rows: Tensor, weight: Tensor) -> Tensor:
        normed = rows / (rows.square().mean(2, keepdim=True) + eps).sqrt() * (weight.double() + gemma)
        result = normed.clone()
        for pair in range(pairs):
            axis = pair % 3 if mrope_section and pair // 3 < mrope_section[pair % 3] else 0
            at = (positions[axis] if positions.dim() == 2 else positions).long()
            turn = torch.complex(cos_sin[at, pair].double(), cos_sin[at, pairs + pair].double())
            point = torch.complex(normed[..., pair], normed[..., pairs + pair]) * turn[:, None]
            result[..., pair], result[..., pairs + pair] = point.real, point.imag
        return result

    keys, values = turned(heads[:, query_end : query_end + kv_heads], k_weight), heads[:, query_end + kv_heads :]
    cache, rows = kv_cache.to(torch.float64, copy=True), torch.cat([keys, values], 2)
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            cache[slot // block_size, :, slot % block_size] = rows[token]
    return turned(heads[:, :query_end:2], q_weight).flatten(1), heads[:, 1:query_end:2].flatten(1), cache
