"""Turning slot-mapping calls into kernel launches."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilestep._core.compiler import compile_launch
from tilestep._core.intmath import ceil_div
from tilestep._core.launch import Fixed, Launch, Operands, shared_out, stride_of
from tilestep._core.programs import build_program
from tilestep._core.target import BackendError, Target
from tilestep.kv.calls import Group, SlotCall, batch_rows
from tilestep.kv.kernel_ascend import ascend_slot_mappings
from tilestep.kv.kernel_slots import slot_mappings
from tilestep.kv.tiles import SIZES, SlotTiles, choose_tiles, size_of


def plan_slots(
    groups: Sequence[Group], call: SlotCall, out: Tensor, gather: str | None, target: Target
) -> Callable[..., None]:
    """A program over `(*call, out)`. The variants for other sizes and strides are compiled with it."""
    make = _ascend_launch if target.ascend else _gpu_launch
    launches = {}
    for size, unit in [*((size, True) for size in SIZES), ("small", False)]:
        tiles = choose_tiles(size, target)
        launches[size, unit] = make(groups, _args(groups, call, out, gather, tiles, unit), tiles, target)
        compile_launch(launches[size, unit], target)
    unit = all(stride == 1 or length <= 1 for stride, length in _inner_strides(groups, call, out).values())
    return build_program(target, [launches[size_of(out.numel(), target) if unit else "small", unit]])


def _inner_strides(groups: Sequence[Group], call: SlotCall, out: Tensor) -> dict[str, tuple[int, int]]:
    """Each stride that is usually 1, with the length of its axis."""
    vectors = {"starts": call.query_start_loc, "positions": call.positions, "mapping": call.idx_mapping, "out": out}
    strides = {f"{name}_stride": (1, 0) if t is None else (t.stride(-1), t.shape[-1]) for name, t in vectors.items()}
    return {**strides, "column_stride": (groups[0].column_stride, max(group.columns for group in groups))}


def _args(
    groups: Sequence[Group], call: SlotCall, out: Tensor, gather: str | None, tiles: SlotTiles, unit: bool
) -> dict[str, Any]:
    """What both kernels take."""
    operands = Operands.of(call, out)
    windowed = tiles.windowed if gather is None else gather == "windowed"
    sharding = max(group.sharding for group in groups)  # Groups are either sharded alike or not at all.
    return {
        "table_ptr": operands.pointer("block_table"),
        "layout_ptr": operands.pointer("layout") if "layout" in call._fields else None,
        "starts_ptr": operands.pointer("query_start_loc"),
        "positions_ptr": operands.pointer("positions"),
        "mapping_ptr": operands.pointer("idx_mapping"),
        "out_ptr": operands.pointer("result"),
        "tokens": call.positions.shape[0],
        "slots": out.shape[-1],
        "rows": batch_rows(call),
        "cp_rank": sharding.rank,
        "cp_interleave": sharding.interleave,
        "table_rows": groups[0].rows,
        "out_group_stride": stride_of(out) if out.dim() == 2 else 0,
        # Address arithmetic is most of this kernel's work, so the usual strides are compiled in.
        **{name: Fixed(1) if unit else stride for name, (stride, _) in _inner_strides(groups, call, out).items()},
        "TOKENS": tiles.tokens,
        "WINDOW": tiles.window(min(group.kernel_block for group in groups)) if windowed else 0,
    }


def _gpu_launch(groups: Sequence[Group], args: dict[str, Any], tiles: SlotTiles, target: Target) -> Launch:
    own = {
        "sample_step": ceil_div(args["rows"] + 1, tiles.samples),
        "offsets": tuple(group.offset for group in groups),
        "columns": tuple(group.columns for group in groups),
        "row_strides": tuple(group.row_stride for group in groups),
        "GROUPS": len(groups),
        "KERNEL_BLOCKS": tuple(group.kernel_block for group in groups),
        "CP_SIZES": tuple(group.sharding.size for group in groups),
        "ENABLED": tuple(group.enabled for group in groups),
        "CP_INTERLEAVE": args["cp_interleave"],
        "SAMPLES": tiles.samples,
        "CHAINED": target.chains,
    }
    grid = (ceil_div(args["slots"], tiles.tokens), len(groups))
    return Launch(slot_mappings, grid, {**args, **own}, tiles.warps, chained=True)


def _ascend_launch(groups: Sequence[Group], args: dict[str, Any], tiles: SlotTiles, target: Target) -> Launch:
    if len(groups) > 1 and args["layout_ptr"] is None:
        raise BackendError('backend "ascend" maps several groups only for tilestep\'s own BlockTables')
    own = {
        "groups": len(groups),
        "only_columns": groups[0].columns,
        "only_kernel_block": groups[0].kernel_block,
        "only_cp_size": groups[0].sharding.size,
        "only_row_stride": groups[0].row_stride,
    }
    jobs = ceil_div(args["slots"], tiles.tokens) * len(groups)
    return shared_out(ascend_slot_mappings, jobs, {**args, **own}, target)
