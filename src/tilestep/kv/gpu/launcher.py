"""The launch of the GPU's slot kernel, which has the groups' block sizes compiled in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Fixed, Launch, Pointer, Typed, Vector, Wait
from tilestep._runtime.target import Target
from tilestep.kv.arguments import Group
from tilestep.kv.gpu.kernel_slots import slot_mappings
from tilestep.kv.tiles import SlotTiles


class _Tables(NamedTuple):
    """What the tables of all groups have in common."""

    ptr: Pointer
    cp_rank: Typed
    rows: Typed
    column_stride: Any
    cp_interleave: Fixed


class _Group(NamedTuple):
    offset: int
    columns: int
    row_stride: int
    kernel_block: Fixed
    cp_size: Fixed
    enabled: Fixed


class _Batch(NamedTuple):
    """The requests. A program's first load reads `samples` of their starts, `sample_step` apart."""

    num_reqs: Typed
    sample_step: Typed
    starts: Vector
    idx_mapping: Vector
    samples: Fixed


def _group(group: Group) -> _Group:
    constants = map(Fixed, (group.kernel_block, group.sharding.size, group.enabled))
    return _Group(group.offset, group.columns, group.row_stride, *constants)


def slot_launch(groups: Sequence[Group], args: dict[str, Any], tiles: SlotTiles, target: Target) -> Launch:
    starts, idx_mapping = Vector.named("starts", args), Vector.named("idx_mapping", args)
    rank, rows, num_reqs = (Typed(args[name], "i32") for name in ("cp_rank", "table_rows", "num_reqs"))
    sample_step = Typed(ceil_div(args["num_reqs"] + 1, tiles.samples), "i32")
    own = {
        "tables": _Tables(args["table_ptr"], rank, rows, args["column_stride"], Fixed(args["cp_interleave"])),
        "groups": tuple(map(_group, groups)),
        "batch": _Batch(num_reqs, sample_step, starts, idx_mapping, Fixed(tiles.samples)),
        "positions": Vector.named("positions", args),
        "out": Vector.named("out", args),
        "PDL": target.supports_pdl,
    }
    grid = (ceil_div(args["num_slots"], tiles.tokens), len(groups))
    return Launch(slot_mappings, grid, {**args, **own}, tiles.warps, wait=Wait.BEFORE_TRIGGER)
