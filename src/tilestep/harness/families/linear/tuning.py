"""What `tune` tries."""

from dataclasses import replace

import torch

from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles
from tilestep.formats import format_with_key
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.linear.tables import around_delta_rule
from tilestep.linear.tiles import BLOCK_TOKENS, STRIP_TOKENS, LinearShape, block_tokens, suits_matvec

_MATVEC = [grid(weight_bytes=(8192, 16384, 32768, 65536), warps=(4, 8))]
_STRIPS = [grid(rows=(16, 32), warps=(4, 8, 16)), grid(stages=(2, 3, 4, 6, 10))]
_MATMUL = [
    grid(block_n=(32, 64, 128), block_k_bytes=(128, 256)),
    grid(warps=(4, 8), stages=(3, 4, 6, 8)),
    grid(splits=(1, 2, 4, 8)),
    grid(in_cluster=(0, 1), even_bytes=(0, 1)),
    grid(prefetch_mib=(0, 8, 16, 32)),
]


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    """The projections of a delta-rule layer. Beside 4-bit experts, checkpoints keep those in floats."""
    format = format_with_key("float" if format_with_key(sizes.format).packed else sizes.format)
    bits = format.bits(torch.empty(0, dtype=format.code_dtypes[0] if format.inputs else sizes.dtype))
    found = {}
    tiles: Tiles
    for tokens in sorted(count for count in sizes.tokens if count <= BLOCK_TOKENS[-1]):
        for case in around_delta_rule(sizes.hidden, sizes.heads, format.key, tokens):
            batch = LinearShape(case.projections[0][0], case.hidden, bits, block_tokens(tokens))
            one, few = (replace(batch, tokens=size) for size in (1, block_tokens(tokens, STRIP_TOKENS)))
            reads_floats = format.has_matvec and sizes.dtype == torch.bfloat16 and tokens <= few.tokens
            has_strips = reads_floats and few.strip_tiles(target).rows > 0
            if tokens == 1 and format.has_matvec and suits_matvec(case.hidden, has_strips):
                shape, tiles, rounds = one, one.matvec_tiles(target), _MATVEC
            elif has_strips:
                shape, tiles, rounds = few, few.strip_tiles(target), _STRIPS
            elif not case.normed and tokens <= max(batch.few_tokens_sizes(format, target), default=0):
                continue  # Its kernel has no tiles to choose.
            else:
                shape, tiles, rounds = batch, batch.matmul_tiles(target), _MATMUL
            found[shape] = Search(replace(case, dtype=sizes.dtype), shape.key(target), tiles, rounds)
    return list(found.values())
