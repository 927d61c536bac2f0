"""What `tune` tries for the router. A block's experts take the tiles that were tuned for `fused_moe`."""

import torch

from tilestep._runtime.target import Target
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.block.cases import RouteCase
from tilestep.harness.families.moe.cases import in_words
from tilestep.moe.router.tiles import RouterShape, choose_tiles
from tilestep.moe.tiles import size_class


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    weight, found = torch.empty(sizes.experts, sizes.hidden, dtype=sizes.dtype, device="meta"), []
    for tokens in sorted(set(map(size_class, sizes.tokens))):
        rounds = [
            grid(block_m=[size for size in (16, 32, 64, 128) if size <= max(tokens, 16)], block_n=(16, 32, 64, 128)),
            grid(block_k=(64, 128, 256), splits=(1, 4, 8)),
            grid(warps=(2, 4, 8), stages=(2, 4)),
            grid(select_rows=(1, 4), select_warps=(1, 4)),
        ]
        shape = RouterShape.of(weight, sizes.dtype, tokens)
        layer = (sizes.hidden, sizes.experts, sizes.top_k)
        case = RouteCase(f"router, {in_words(tokens)}", tokens, *layer, dtype=sizes.dtype)
        found.append(Search(case, shape.key(target), choose_tiles(shape, target), rounds))
    return found
