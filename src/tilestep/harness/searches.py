"""What `tune` tries: for each kernel and size class, a case to time and the tiles to vary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from tilestep._core.target import Target
from tilestep._core.tuned import Tiles, TunedKey
from tilestep.conv import tiles as conv_tiles
from tilestep.harness.cases.base import Case
from tilestep.harness.cases.conv import PrefillCase, UpdateCase
from tilestep.harness.cases.moe import MoeCase, in_words
from tilestep.harness.cases.slots import SlotCase
from tilestep.kv import tiles as slot_tiles
from tilestep.moe import tiles as moe_tiles

Change = dict[str, int]


@dataclass(frozen=True)
class Search:
    case: Case
    key: TunedKey
    start: Tiles
    rounds: Sequence[Sequence[Change]]  # Each round tries its changes on the best tiles so far.


def _grid(**choices: Sequence[int]) -> list[Change]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def conv_searches(dim: int, width: int, dtype: torch.dtype, target: Target) -> list[Search]:
    threads = [
        {"channels": lanes * warps * target.warp_size, "warps": warps} for lanes in (2, 4, 8) for warps in (2, 4, 8)
    ]
    searches = []
    for kernel in ("prefill", "update"):
        most = max(conv_tiles.most_small_rows(kernel, dim, target), 1)
        for size, rows in zip(conv_tiles.SIZES, (max(most // 2, 1), 8 * most), strict=True):
            label = f"{kernel} D={dim}, {size}"
            case: Case = UpdateCase(label, [1] * rows, dim, width, dtype)
            rounds = [threads]
            if kernel == "prefill":
                case = PrefillCase(label, [rows // 2, rows - rows // 2], dim, width, dtype)
                rounds += [_grid(tokens=(4, 8, 16, 32)), _grid(blocks=(1, 2, 4))]
            shape = conv_tiles.ConvShape(kernel, dim, width, dtype.itemsize, size)
            searches.append(Search(case, shape.key(target), conv_tiles.choose_tiles(shape, target), rounds))
    return searches


def slot_searches(target: Target) -> list[Search]:
    rounds = [
        _grid(tokens=(128, 256, 512, 1024, 2048), warps=(4, 8)),
        _grid(samples=(32, 128, 512)),
        _grid(windowed=(0, 1)),
    ]
    small = SlotCase("slots, small", [1] * 128 + [2048], padded=4096)
    large = replace(small, label="slots, large", lengths=[4096] * target.cores)
    return [
        Search(case, slot_tiles.tuned_key(size, target), slot_tiles.choose_tiles(size, target), rounds)
        for size, case in zip(slot_tiles.SIZES, (small, large), strict=True)
    ]


def moe_searches(layer: MoeCase, tokens: Sequence[int], target: Target) -> list[Search]:
    rounds = [_grid(tokens=(16, 32, 64, 128))]
    for stage in ("up", "down"):
        sizes = {f"{stage}_rows": (64, 128, 256), f"{stage}_depth": (128, 256)}
        rounds += [_grid(**sizes), _grid(**{f"{stage}_warps": (4, 8), f"{stage}_stages": (2, 3, 4, 5)})]
    rounds += [
        _grid(early=(0, 1, 3)),
        _grid(narrow=(0, 1, 3)),
        _grid(keep=(0, 1), discard=(0, 1)),
        _grid(group=(1, 4, 16)),
    ]
    itemsize = 1 if layer.quantized else layer.dtype.itemsize
    searches = []
    for count in sorted({moe_tiles.size_class(count) for count in tokens}):
        sizes_ = (layer.hidden, layer.intermediate, layer.experts * layer.ranks, layer.top_k, itemsize, count)
        shape = moe_tiles.MoeShape(*sizes_)
        case = replace(layer, label=f"moe, {in_words(count)}", tokens=count)
        searches.append(Search(case, shape.key(target), moe_tiles.choose_tiles(shape, target), rounds))
    return searches
