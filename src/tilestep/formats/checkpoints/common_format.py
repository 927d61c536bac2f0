"""One format for projections that are held together, although a checkpoint's rules gave them different ones.

No weight changes: a large group becomes several small ones with its scale, and a symmetric int4 gets the zero point 8.
"""

import torch

from tilestep._core.intmath import ceil_div
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.checkpoints.groups import regrouped
from tilestep.formats.checkpoints.stored import Loaded
from tilestep.formats.fp8 import Fp8, Fp8Block
from tilestep.formats.int4 import SYMMETRIC_ZERO, WHOLE_ROW, Int4
from tilestep.formats.w8a16 import Fp8BlockW8A16, Int8GroupW8A16


def common_format(one: WeightFormat, other: WeightFormat) -> WeightFormat | None:
    """The format that holds the weights of both exactly, if there is one. It is weight-only if either is."""
    if one == other:
        return one
    sizes = [size for size in (_group_size(one), _group_size(other)) if size != WHOLE_ROW]
    if isinstance(one, Int4) and isinstance(other, Int4):
        return Int4(min(sizes, default=WHOLE_ROW), one.zero_points | other.zero_points)
    if one.code_dtypes == other.code_dtypes == (torch.int8,):
        return Int8GroupW8A16(min(sizes)) if sizes else FORMATS["int8_w8a16"]
    if isinstance(one, Fp8Block) and isinstance(other, Fp8Block):
        kind = Fp8Block if one.inputs and other.inputs else Fp8BlockW8A16
        return kind(min(one.block_n, other.block_n), min(one.block_k, other.block_k))
    return FORMATS["fp8_w8a16"] if isinstance(one, Fp8) and isinstance(other, Fp8) else None


def converted(loaded: Loaded, format: WeightFormat, fused: bool) -> Loaded:
    """The same weights, in a format that `common_format` gave. A `fused` matrix holds gate's rows and then up's."""
    old, (codes, *grids), k = loaded
    if old == format:
        return loaded
    if isinstance(old, Fp8Block) and isinstance(format, Fp8Block):
        halves = regrouped(grids[0], old.block_k, format.block_k, k).chunk(1 + fused)
        height = ceil_div(len(codes) // len(halves), format.block_n)
        grids = [torch.cat([half.repeat_interleave(old.block_n // format.block_n, 0)[:height] for half in halves])]
    elif isinstance(format, Int4 | Int8GroupW8A16):
        grids = [regrouped(grid.reshape(len(codes), -1), _group_size(old), format.group_size, k) for grid in grids]
        if len(format.suffixes) > len(old.suffixes):
            grids.append(torch.full_like(grids[0], SYMMETRIC_ZERO, dtype=torch.uint8))
    return Loaded(format, (codes, *grids), k)


def _group_size(format: WeightFormat) -> int:
    return format.group_size if isinstance(format, Int4 | Int8GroupW8A16) else WHOLE_ROW
