"""Turning slot-mapping calls and table upkeep into kernel launches."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Fixed, Launch, Operands, Pointer, build_program, compile_launch, stride_of
from tilestep._core.target import Target
from tilestep.kv import kernel_tables
from tilestep.kv.calls import Group, SlotCall, batch_rows
from tilestep.kv.kernel_slots import slot_mappings
from tilestep.kv.staging import Mailbox, Records
from tilestep.kv.tiles import SIZES, SlotTiles, choose_tiles, size_of

_TABLE_BLOCK = 1024
_MAX_ROW_SHARES = 64
_TABLE_ARGS = {"table_ptr": Pointer(0, torch.int32), "layout_ptr": Pointer(1, torch.int64), "BLOCK": _TABLE_BLOCK}


def plan_slots(
    groups: Sequence[Group], call: SlotCall, out: Tensor, gather: str | None, target: Target
) -> Callable[..., None]:
    """A program over `(*call, out)`. The variants for other sizes and strides are compiled with it."""
    variants = [(size, True) for size in SIZES] + [("small", False)]
    launches = {
        (size, unit): _slots_launch(groups, call, out, gather, choose_tiles(size, target), unit, target)
        for size, unit in variants
    }
    for launch in launches.values():
        compile_launch(launch, target)
    unit = all(stride == 1 or length <= 1 for stride, length in _inner_strides(groups, call, out).values())
    return build_program(target, [launches[size_of(out.numel(), target) if unit else "small", unit]])


def _inner_strides(groups: Sequence[Group], call: SlotCall, out: Tensor) -> dict[str, tuple[int, int]]:
    """Each stride that is usually 1, with the length of its axis."""
    vectors = {"starts": call.query_start_loc, "positions": call.positions, "mapping": call.idx_mapping, "out": out}
    strides = {f"{name}_stride": (1, 0) if t is None else (t.stride(-1), t.shape[-1]) for name, t in vectors.items()}
    return {**strides, "column_stride": (groups[0].column_stride, max(group.columns for group in groups))}


def _slots_launch(
    groups: Sequence[Group],
    call: SlotCall,
    out: Tensor,
    gather: str | None,
    tiles: SlotTiles,
    unit: bool,
    target: Target,
) -> Launch:
    operands, rows = Operands.of(call, out), batch_rows(call)
    windowed = tiles.windowed if gather is None else gather == "windowed"
    sharding = max(group.sharding for group in groups)  # Groups are either sharded alike or not at all.
    args = {
        "table_ptr": operands.pointer("block_table"),
        "starts_ptr": operands.pointer("query_start_loc"),
        "positions_ptr": operands.pointer("positions"),
        "mapping_ptr": operands.pointer("idx_mapping"),
        "out_ptr": operands.pointer("result"),
        "tokens": call.positions.shape[0],
        "slots": out.shape[-1],
        "rows": rows,
        "sample_step": ceil_div(rows + 1, tiles.samples),
        "cp_rank": sharding.rank,
        "table_rows": groups[0].rows,
        "out_group_stride": stride_of(out) if out.dim() == 2 else 0,
        # Address arithmetic is most of this kernel's work, so the usual strides are compiled in.
        **{name: Fixed(1) if unit else stride for name, (stride, _) in _inner_strides(groups, call, out).items()},
        "offsets": tuple(group.offset for group in groups),
        "columns": tuple(group.columns for group in groups),
        "row_strides": tuple(group.row_stride for group in groups),
        "GROUPS": len(groups),
        "KERNEL_BLOCKS": tuple(group.kernel_block for group in groups),
        "CP_SIZES": tuple(group.sharding.size for group in groups),
        "ENABLED": tuple(group.enabled for group in groups),
        "CP_INTERLEAVE": sharding.interleave,
        "TOKENS": tiles.tokens,
        "SAMPLES": tiles.samples,
        "WINDOW": tiles.window(min(group.kernel_block for group in groups)) if windowed else 0,
        "CHAINED": target.chains,
    }
    return Launch(slot_mappings, (ceil_div(out.shape[-1], tiles.tokens), len(groups)), args, tiles.warps, chained=True)


class TableKernels:
    """The launches that keep one `BlockTables` up to date."""

    def __init__(self, groups: Sequence[Group], ratios: Sequence[int], device: torch.device, target: Target) -> None:
        self._groups, self._target = groups, target
        layout = [(group.offset, group.columns, ratio) for group, ratio in zip(groups, ratios, strict=True)]
        self._layout = torch.tensor(layout, dtype=torch.int64, device=device)
        self._mailbox = None if device.type == "cpu" else Mailbox(device)
        _plan_write(len(groups), 0, target)  # Compiles now, since a warm-up step may have nothing to write.

    def write(self, storage: Tensor, records: Records) -> None:
        program = _plan_write(len(self._groups), records.count, self._target)
        if self._mailbox is None:
            program(storage, self._layout, torch.frombuffer(records.message(), dtype=torch.int32))
        else:
            program(storage, self._layout, self._mailbox.fill(records.message()))
            self._mailbox.sent()

    def plan_gather(
        self, storage: Tensor, gathered: Tensor, idx_mapping: Tensor, rows: int
    ) -> Callable[[Tensor], None]:
        """A function of `idx_mapping` that fills the first `rows` rows of `gathered`."""
        args = {
            **_TABLE_ARGS,
            "out_ptr": Pointer(2, torch.int32),
            "mapping_ptr": Pointer(3, idx_mapping.dtype),
            "mapping_stride": stride_of(idx_mapping),
            "requests": idx_mapping.shape[0],
            "table_rows": self._groups[0].rows,
        }
        shares = min(ceil_div(max(group.columns for group in self._groups), _TABLE_BLOCK), _MAX_ROW_SHARES)
        launch = Launch(kernel_tables.gather_tables, (rows, len(self._groups), shares), args)
        return partial(build_program(self._target, [launch]), storage, self._layout, gathered)


@lru_cache(maxsize=4096)
def _plan_write(groups: int, records: int, target: Target) -> Callable[..., None]:
    args = {**_TABLE_ARGS, "message_ptr": Pointer(2, torch.int32), "GROUPS": groups, "GROUPS_BLOCK": next_pow2(groups)}
    return build_program(target, [Launch(kernel_tables.write_tables, (records, groups), args)])
