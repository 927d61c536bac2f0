"""What `tune` tries."""

import torch

from tilestep._runtime.target import Target
from tilestep.formats import format_with_key
from tilestep.formats.base import Matrix
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.moe.cases import MoeCase, in_words
from tilestep.moe import tiles


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    format = format_with_key(sizes.format)
    bits = format.bits(format.quantize(torch.ones(128, 128, dtype=sizes.dtype, device="cpu"), Matrix(128, 128))[0])
    rounds = [grid(block_m=(16, 32, 64, 128))]
    longest = format.max_block_k * bits // 8 if format.max_block_k else 256
    steps = [longest // part for part in ((4, 2, 1) if bits == 4 else (2, 1)) if longest // part >= 32]
    depths = (2, 3, 4, 5, 7) if format.max_block_k else (2, 3, 4, 5)  # Short steps need more of them in flight.
    for stage in ("up", "down"):
        blocks = {f"{stage}_block_n": (64, 128, 256), f"{stage}_block_k_bytes": steps}
        rounds += [grid(**blocks), grid(**{f"{stage}_warps": (4, 8), f"{stage}_stages": depths})]
    rounds += [
        grid(prefetch_steps=(0, 1, 3)),
        grid(max_halvings=(0, 1, 3)),
        grid(keep_in_l2=(0, 1), discard_from_l2=(0, 1)),
        grid(group_m=(1, 4, 16)),
    ]
    found = []
    for tokens in sorted({tiles.size_class(count) for count in sizes.tokens}):
        shape = tiles.MoeShape(sizes.hidden, sizes.intermediate, sizes.experts, sizes.top_k, format.name, bits, tokens)
        layer = (sizes.hidden, sizes.intermediate, sizes.experts // sizes.ep, sizes.top_k, sizes.dtype, format.key)
        case = MoeCase(f"moe, {in_words(tokens)}", tokens, *layer, ranks=sizes.ep)
        found.append(Search(case, shape.key(target), tiles.choose_tiles(shape, target), rounds))
    return found
