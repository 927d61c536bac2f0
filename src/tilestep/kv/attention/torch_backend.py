"""`decode_attention` in plain PyTorch. It reads the lengths on the host."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tilestep.kv.attention.arguments import AttentionCall, scale_of


@torch.no_grad()
def run(call: AttentionCall) -> None:
    (blocks, _, block_size, width), out = call.kv_cache.shape, call.out.detach().zero_()
    rows, lengths = pairwise(call.query_start_loc.clamp(0, len(out)).tolist()), call.seq_lens.tolist()
    for (first, end), length, table in zip(rows, lengths, call.block_table, strict=True):
        places = torch.arange(min(max(length, 0), len(table) * block_size), device=out.device)
        if not 1 <= (count := end - first) <= call.max_query_len or not len(places):
            continue
        cached = call.kv_cache[table[places // block_size].clamp(0, blocks - 1).long(), :, places % block_size]
        keys, values = cached.transpose(0, 1).float().chunk(2, 2)
        queries = call.q[first : first + count].unflatten(1, (-1, width // 2)).transpose(0, 1).float()
        seen = places <= torch.arange(count, device=out.device)[:, None] + len(places) - count
        heads = F.scaled_dot_product_attention(queries, keys, values, seen, scale=scale_of(call), enable_gqa=True)
        out[first : first + count] = heads.transpose(0, 1).flatten(1)
