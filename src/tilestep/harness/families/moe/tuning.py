"""What `tune` tries."""

import torch

from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep.formats import format_with_key
from tilestep.formats.base import Matrix
from tilestep.formats.matmul.moe_tiles import MoeShape
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.moe.cases import MoeCase, in_words
from tilestep.moe import tiles
from tilestep.moe.matvec import tiles as matvec

_MATVEC_ROUNDS = [grid(up_rows=(2, 4, 8), up_warps=(2, 4, 8)), grid(down_rows=(4, 8, 16), down_warps=(2, 4, 8))]


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    format = format_with_key(sizes.format)
    bits = format.bits(format.quantize(torch.ones(128, 128, dtype=sizes.dtype, device="cpu"), Matrix(128, 128))[0])
    rounds = [grid(block_m=(16, 32, 64, 128))]
    steps, depths = (32, 64, 128) if bits == 4 else (128, 256), (2, 3, 4, 5)
    for stage in ("up", "down"):
        blocks = {f"{stage}_block_n": (64, 128, 256), f"{stage}_block_k_bytes": steps}
        rounds += [grid(**blocks), grid(**{f"{stage}_warps": (4, 8), f"{stage}_stages": depths})]
    rounds += [
        grid(prefetch_steps=(0, 1, 3)),
        grid(max_halvings=(0, 1, 3)),
        grid(keep_in_l2=(0, 1), discard_from_l2=(0, 1)),
        grid(group_m=(1, 4, 16)),
    ]
    found: dict[TunedKey, Search] = {}
    few = matvec.MatvecShape(sizes.hidden, sizes.intermediate, sizes.top_k, bits)
    whole_blocks = tiles.has_whole_blocks(format, sizes.hidden, sizes.intermediate, target)
    for tokens in sorted({tiles.size_class(count) for count in sizes.tokens}):
        shape = MoeShape(sizes.hidden, sizes.intermediate, sizes.experts, sizes.top_k, format.name, bits, tokens)
        layer = (sizes.hidden, sizes.intermediate, sizes.experts // sizes.ep, sizes.top_k, sizes.dtype, format.key)
        case = MoeCase(f"moe, {in_words(tokens)}", tokens, *layer, ranks=sizes.ep)
        if few.suits(format, tokens) and not target.ascend:
            search = Search(case, few.key(target), matvec.choose_tiles(few, target), _MATVEC_ROUNDS)
        else:
            search = Search(case, shape.key(target), tiles.choose_tiles(shape, target, whole_blocks), rounds)
        found.setdefault(search.key, search)
    return list(found.values())
