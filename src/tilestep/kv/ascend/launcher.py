"""The launch of Ascend's slot kernel, which reads the groups from a table on the device."""

from collections.abc import Sequence
from typing import Any

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Launch
from tilestep._runtime.pipeline import grid_stride_launch
from tilestep._runtime.target import BackendError, Target
from tilestep.kv.arguments import Group
from tilestep.kv.ascend.kernel_slots import ascend_slot_mappings
from tilestep.kv.tiles import SlotTiles


def slot_launch(groups: Sequence[Group], args: dict[str, Any], tiles: SlotTiles, target: Target) -> Launch:
    if len(groups) > 1 and args["layout_ptr"] is None:
        raise BackendError('backend "ascend" maps several groups only for tilestep\'s own BlockTables')
    own = {
        "groups": len(groups),
        "only_columns": groups[0].columns,
        "only_kernel_block": groups[0].kernel_block,
        "only_cp_size": groups[0].sharding.size,
        "only_row_stride": groups[0].row_stride,
    }
    jobs = ceil_div(args["num_slots"], tiles.tokens) * len(groups)
    return grid_stride_launch(ascend_slot_mappings, jobs, {**args, **own}, target)
