"""Reading int8 and FP8 projections."""

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, Shape
from tilestep._core.intmath import ceil_div
from tilestep.formats import FORMATS
from tilestep.formats.checkpoints.groups import group_size, regrouped
from tilestep.formats.checkpoints.stored import Loaded, Stored, for_each_row
from tilestep.formats.fp8 import BLOCK_SIDES, Fp8Block
from tilestep.formats.inputs import E4M3
from tilestep.formats.int4 import WHOLE_ROW, our_group_size
from tilestep.formats.schemes import Scheme
from tilestep.formats.w8a16 import Fp8BlockW8A16, Int8GroupW8A16

_SCALES = (*FLOATS, torch.float8_e8m0fnu)


def read_fp8(stored: Stored, scheme: Scheme) -> Loaded:
    """Despite its name, weight_scale_inv multiplies the codes too."""
    weight = stored.take("weight", (E4M3,), ("outputs", "inputs"))
    (n, k), kind = weight.shape, Fp8BlockW8A16 if scheme.weight_only else Fp8Block
    blocks = kind.of(list(scheme.block_shape or (128, 128)), "the config's block size")
    names = ("weight_scale_inv", "weight_scale") if scheme.block_shape else ("weight_scale", "weight_scale_inv")
    name, columns = stored.spelling(*names, "scale"), ceil_div(k, blocks.block_k)
    heights = [ceil_div(n, blocks.block_n), *[2 * ceil_div(n // 2, blocks.block_n)] * stored.fused]
    # ModelOpt keeps an axis of 1 for each side of a block.
    grids = [(height, columns) for height in heights] + [(heights[0], 1, columns, 1)]
    rows: list[Shape] = [] if scheme.block_shape else [*stored.numbers(), (n,), (n, 1)]
    shapes = [*rows, *dict.fromkeys(grids)] if scheme.group_size is None else rows
    _require_symmetric(stored, shapes)
    scales = stored.take(name, _SCALES, *shapes).float()
    # A small matrix is one block, and its one number could be of either format.
    in_blocks = scheme.block_shape or tuple(scales.shape) not in rows or name == "weight_scale_inv"
    if not (in_blocks and scales.shape in grids and scheme.group_size is None):
        return Loaded(FORMATS["fp8_w8a16" if scheme.weight_only else "fp8"], (weight, for_each_row(scales, n)), k)
    grid = scales.reshape(len(scales), columns)
    if stored.fused and n % 2 == 0 and n // 2 % blocks.block_n:
        blocks, grid = _grid_for_each_half(stored, name, grid, n // 2, blocks)
    return Loaded(blocks, (weight, grid), k)


def _grid_for_each_half(
    stored: Stored, name: str, grid: Tensor, half: int, blocks: Fp8Block
) -> tuple[Fp8Block, Tensor]:
    """Gate's rows end inside a block. Some writers then start a new block for up, and others run on.

    With 192 rows each and blocks of 128, the grids have 4 and 3 rows, and blocks of 64 say what the second does.
    With 200 rows each, both grids have 4.
    """
    apart, running = 2 * ceil_div(half, blocks.block_n), ceil_div(2 * half, blocks.block_n)
    advice = "store gate_proj and up_proj apart"
    if apart == running:
        stored.refuse(
            name,
            f"is ambiguous: up's rows start at {half}, inside a block of {blocks.block_n}, and the grid's {apart} rows "
            f"could start anew there or run over both halves; {advice}",
        )
    if len(grid) == apart:
        return blocks, grid
    owners = (torch.arange(2 * half, device=grid.device) // blocks.block_n).view(2, half)
    for side in reversed(BLOCK_SIDES):
        if side <= blocks.block_n and torch.equal(owners[:, ::side].repeat_interleave(side, 1)[:, :half], owners):
            return type(blocks)(side, blocks.block_k), grid[owners[:, ::side].flatten()]
    stored.refuse(name, f"runs over gate and up, whose {half} rows each are no multiple of 32; {advice}")


def read_int8(stored: Stored, scheme: Scheme) -> Loaded:
    weight = stored.take("weight", (torch.int8,), ("outputs", "inputs"))
    if "SCB" not in stored:
        return int8_with_scales(stored, scheme, weight)
    # bitsandbytes stores each row's largest weight.
    if "weight_format" in stored and stored.take("weight_format", (torch.uint8,), ()).item():
        stored.refuse("weight_format", "is not 0, and only codes in rows are served")
    return int8_in_groups(weight, stored.take("SCB", FLOATS, (len(weight),)).float()[:, None] / 127, WHOLE_ROW, True)


def int8_with_scales(stored: Stored, scheme: Scheme, codes: Tensor) -> Loaded:
    """The codes, with the weight_scale beside them. A block's scale is repeated for each of its rows."""
    (n, k), name = codes.shape, "weight_scale"
    by_row: list[Shape] = [*stored.numbers(), (n,), (n, 1)]
    if scheme.block_shape:
        side, size = scheme.block_shape
        if stored.fused and n // 2 % side:
            stored.refuse(name, f"is ambiguous: up's rows start inside a block of {side}; store gate and up apart")
        shapes: list[Shape] = [(ceil_div(n, side), ceil_div(k, size))]
        scheme = scheme._replace(group_size=size)
    elif scheme.group_size == WHOLE_ROW:
        shapes = by_row
    else:
        shapes = [*([] if scheme.group_size else by_row), (n, "groups"), (n, "groups", 1)]
    _require_symmetric(stored, shapes)
    scales = stored.take(name, _SCALES, *shapes).float()
    if scheme.block_shape:
        scales = scales[torch.arange(n, device=scales.device) // scheme.block_shape[0]]
    elif tuple(scales.shape) in by_row:
        scales = for_each_row(scales, n)[:, None]
    scales = scales.flatten(1)
    return int8_in_groups(codes, scales, group_size(stored, name, k, scales.shape[1], scheme, 8), scheme.weight_only)


def int8_in_groups(codes: Tensor, scales: Tensor, size: int, weight_only: bool) -> Loaded:
    """From scales [N, groups]. Weights in groups always meet the activations as they are."""
    k, ours = codes.shape[1], our_group_size(size)
    if size == WHOLE_ROW:
        return Loaded(FORMATS["int8_w8a16" if weight_only else "int8"], (codes, scales[:, 0].float()), k)
    return Loaded(Int8GroupW8A16(ours), (codes, regrouped(scales.float(), size, ours, k)), k)


def _require_symmetric(stored: Stored, shapes: list[Shape]) -> None:
    name = "weight_zero_point"
    if name in stored and stored.take(name, (*FLOATS, *INDICES, torch.int8, E4M3), *shapes).float().any():
        stored.refuse(name, "is not zero, and asymmetric 8-bit weights are not served")
