"""What `tune` tries."""

from tilestep._runtime.target import Target
from tilestep.harness.cases import Case
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.recurrent.conv import tiles


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    dim, width, dtype = sizes.dim, sizes.width, sizes.dtype
    threads = [
        {"channels": lanes * warps * target.warp_size, "warps": warps} for lanes in (2, 4, 8) for warps in (2, 4, 8)
    ]
    found = []
    for kernel in ("prefill", "update"):
        most = max(tiles.most_small_rows(kernel, dim, target), 1)
        for size, rows in zip(tiles.SIZES, (max(most // 2, 1), 8 * most), strict=True):
            label = f"{kernel} D={dim}, {size}"
            case: Case = UpdateCase(label, [1] * rows, dim, width, dtype)
            rounds = [threads]
            if kernel == "prefill":
                case = PrefillCase(label, [rows // 2, rows - rows // 2], dim, width, dtype)
                rounds += [grid(tokens=(4, 8, 16, 32)), grid(blocks=(1, 2, 4))]
            shape = tiles.ConvShape(kernel, dim, width, dtype.itemsize, size)
            found.append(Search(case, shape.key(target), tiles.choose_tiles(shape, target), rounds))
    return found
