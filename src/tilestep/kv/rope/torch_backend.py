"""`qk_norm_rope` in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.kv.rope.arguments import RopeCall, q_width


@torch.no_grad()
def run(call: RopeCall) -> None:
    (blocks, heads, block_size, _), size = call.kv_cache.shape, len(call.q_weight)
    queries, keys, values = call.qkv.split([2 * q_width(call), heads * size, heads * size], 1)
    queries, gates = queries.unflatten(1, (q_width(call) // size, 2, size)).unbind(2)
    cos, sin = _angles(call)

    def turned(rows: Tensor, weight: Tensor) -> Tensor:
        normed = F.rms_norm(rows.float(), (size,), weight.float() + bool(call.gemma), call.eps).to(rows.dtype).float()
        first, second, rest = normed.split([cos.shape[2], cos.shape[2], size - 2 * cos.shape[2]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(rows.dtype)

    call.q.detach().copy_(turned(queries, call.q_weight).flatten(1))
    call.gate.detach().copy_(gates.flatten(1))
    keys, values = (rows.unflatten(1, (heads, size)) for rows in (keys, values))
    (stored,) = ((call.slots >= 0) & (call.slots < blocks * block_size)).nonzero(as_tuple=True)
    slots, rows = call.slots[stored].long(), torch.cat([turned(keys, call.k_weight), values], 2)
    call.kv_cache.detach()[slots // block_size, :, slots % block_size] = rows[stored]


def _angles(call: RopeCall) -> tuple[Tensor, ...]:
    """The cosines and the sines, each [tokens, 1, pairs]."""
    positions, pairs = call.positions.clamp(0, len(call.cos_sin) - 1), call.cos_sin.shape[1] // 2
    table = call.cos_sin[positions.long()].float().unflatten(-1, (2, pairs))
    if positions.dim() == 2:
        table, heights, widths = table
        table[..., 1 : 3 * call.height_pairs : 3] = heights[..., 1 : 3 * call.height_pairs : 3]
        table[..., 2 : 3 * call.width_pairs : 3] = widths[..., 2 : 3 * call.width_pairs : 3]
    return table.split(1, 1)
