"""What `tune` tries."""

from dataclasses import replace

from tilestep._runtime.target import Target
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.slots.cases import SlotCase
from tilestep.kv import tiles


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    rounds = [
        grid(tokens=(128, 256, 512, 1024, 2048), warps=(4, 8)),
        grid(samples=(32, 128, 512)),
        grid(windowed=(0, 1)),
    ]
    small = SlotCase("slots, small", [1] * 128 + [2048], padded=4096)
    large = replace(small, label="slots, large", lengths=[4096] * target.cores)
    return [
        Search(case, tiles.tuned_key(size, target), tiles.choose_tiles(size, target), rounds)
        for size, case in zip(tiles.SIZES, (small, large), strict=True)
    ]
