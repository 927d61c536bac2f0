"""What the slot kernels of GPUs and of Ascend have in common: their variants and most of their arguments."""

from collections.abc import Sequence
from typing import Any

from tilestep._runtime.launch import Fixed, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.kv.arguments import AllGroupsCall, Group, SlotCall, batch_rows
from tilestep.kv.tiles import SIZES, SlotTiles, choose_tiles, size_of


def plan_slots(groups: Sequence[Group], call: SlotCall, gather: str | None, target: Target) -> Pipeline:
    """Plan the slot kernel's launch, and compile its variants for other sizes and strides too."""
    if target.ascend:
        from tilestep.kv.ascend.launcher import slot_launch
    else:
        from tilestep.kv.gpu.launcher import slot_launch
    launches = {}
    for size, unit_strides in [*((size, True) for size in SIZES), ("small", False)]:
        tiles = choose_tiles(size, target)
        args = _args(groups, call, gather, tiles, unit_strides)
        launches[size, unit_strides] = slot_launch(groups, args, tiles, target)
    unit_strides = all(stride == 1 or length <= 1 for stride, length in _inner_strides(groups, call).values())
    pipeline = Pipeline(target, call.out.device)
    pipeline.add(launches[size_of(call.out.numel(), target) if unit_strides else "small", unit_strides])
    pipeline.variants += launches.values()
    return pipeline


def _inner_strides(groups: Sequence[Group], call: SlotCall) -> dict[str, tuple[int, int]]:
    """Each stride that is usually 1, with the length of its axis."""
    vectors = {
        "starts_stride": call.query_start_loc,
        "positions_stride": call.positions,
        "idx_mapping_stride": call.idx_mapping,
        "out_stride": call.out,
    }
    strides = {name: (1, 0) if t is None else (t.stride(-1), t.shape[-1]) for name, t in vectors.items()}
    return {**strides, "column_stride": (groups[0].column_stride, max(group.columns for group in groups))}


def _args(
    groups: Sequence[Group], call: SlotCall, gather: str | None, tiles: SlotTiles, unit_strides: bool
) -> dict[str, Any]:
    windowed = tiles.windowed if gather is None else gather == "windowed"
    sharding = max(group.sharding for group in groups)  # Groups are either sharded alike or not at all.
    return {
        "table_ptr": pointer(call.block_table),
        "layout_ptr": pointer(call.layout) if isinstance(call, AllGroupsCall) else None,
        "starts_ptr": pointer(call.query_start_loc),
        "positions_ptr": pointer(call.positions),
        "idx_mapping_ptr": pointer(call.idx_mapping),
        "out_ptr": pointer(call.out),
        "num_tokens": call.positions.shape[0],
        "num_slots": call.out.shape[-1],
        "num_reqs": batch_rows(call),
        "cp_rank": sharding.rank,
        "cp_interleave": sharding.interleave,
        "table_rows": groups[0].rows,
        "out_group_stride": stride_of(call.out) if call.out.dim() == 2 else 0,
        # Address arithmetic is most of this kernel's work, so the usual strides are compiled in.
        **{name: Fixed(1) if unit_strides else stride for name, (stride, _) in _inner_strides(groups, call).items()},
        "BLOCK_T": tiles.tokens,
        "WINDOW": tiles.window(min(group.kernel_block for group in groups)) if windowed else 0,
    }
