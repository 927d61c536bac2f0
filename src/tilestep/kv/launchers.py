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
    """A program over `(*call, out)`. The kernel for the other size of call is compiled with it."""
    launches = {size: _slots_launch(groups, call, out, gather, choose_tiles(size, target), target) for size in SIZES}
    for launch in launches.values():
        compile_launch(launch, target)
    return build_program(target, [launches[size_of(out.numel(), target)]])


def _slots_launch(
    groups: Sequence[Group], call: SlotCall, out: Tensor, gather: str | None, tiles: SlotTiles, target: Target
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
        "starts_stride": _unit_or(call.query_start_loc.stride(0)),
        "positions_stride": _unit_or(call.positions.stride(0)),
        "mapping_stride": 0 if call.idx_mapping is None else _unit_or(call.idx_mapping.stride(0)),
        "out_group_stride": stride_of(out) if out.dim() == 2 else 0,
        "out_stride": _unit_or(out.stride(-1)),
        "column_stride": _unit_or(groups[0].column_stride),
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


def _unit_or(stride: int) -> int | Fixed:
    """Address arithmetic is most of this kernel's work, so the usual stride is compiled in."""
    return Fixed(1) if stride == 1 else stride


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
