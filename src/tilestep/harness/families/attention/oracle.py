"""A slow, literal definition of `decode_attention`. It shares no code with the operator."""

import torch
from torch import Tensor


def decode_attention(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    max_query_len: int = 1,
    scale: float | None = None,
) -> Tensor:
    """In float64."""
    _, kv_heads, block_size, width = kv_cache.shape
    size, starts, out = width // 2, query_start_loc.tolist(), torch.zeros_like(q, dtype=torch.float64)
    for sequence, length in enumerate(seq_lens.tolist()):
        for row in range(starts[sequence], starts[sequence + 1]):
            seen = length - (starts[sequence + 1] - 1 - row)
            blocks = block_table[sequence, : -(-seen // block_size)].long()
            cached = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :seen].double()
            scores = q[row].double().view(kv_heads, -1, size) @ cached[..., :size].mT * (scale or size**-0.5)
            out[row] = (scores.softmax(2) @ cached[..., size:]).flatten()
    return out
