"""The launch of the GPU's slot kernel, which has the groups' block sizes compiled in."""

from collections.abc import Sequence
from typing import Any

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Launch, Wait
from tilestep._runtime.target import Target
from tilestep.kv.arguments import Group
from tilestep.kv.gpu.kernel_slots import slot_mappings
from tilestep.kv.tiles import SlotTiles


def slot_launch(groups: Sequence[Group], args: dict[str, Any], tiles: SlotTiles, target: Target) -> Launch:
    own = {
        "sample_step": ceil_div(args["num_reqs"] + 1, tiles.samples),
        "offsets": tuple(group.offset for group in groups),
        "columns": tuple(group.columns for group in groups),
        "row_strides": tuple(group.row_stride for group in groups),
        "GROUPS": len(groups),
        "KERNEL_BLOCKS": tuple(group.kernel_block for group in groups),
        "CP_SIZES": tuple(group.sharding.size for group in groups),
        "ENABLED": tuple(group.enabled for group in groups),
        "CP_INTERLEAVE": args["cp_interleave"],
        "SAMPLES": tiles.samples,
        "PDL": target.supports_pdl,
    }
    grid = (ceil_div(args["num_slots"], tiles.tokens), len(groups))
    return Launch(slot_mappings, grid, {**args, **own}, tiles.warps, wait=Wait.BEFORE_TRIGGER)
