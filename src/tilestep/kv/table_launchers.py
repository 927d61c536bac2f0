"""Turning the upkeep of block tables into kernel launches."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Pointer, shared_out, stride_of
from tilestep._core.programs import build_program
from tilestep._core.target import Target
from tilestep.kv import kernel_tables
from tilestep.kv.calls import Group
from tilestep.kv.staging import Mailbox, Records

_TABLE_BLOCK = 1024
_MAX_ROW_SHARES = 64
_TABLE_ARGS = {"table_ptr": Pointer(0, torch.int32), "layout_ptr": Pointer(1, torch.int64), "BLOCK": _TABLE_BLOCK}


class TableKernels:
    """The launches that keep one `BlockTables` up to date."""

    def __init__(self, groups: Sequence[Group], ratios: Sequence[int], device: torch.device, target: Target) -> None:
        self._groups, self._target = groups, target
        layout = [
            (group.offset, group.columns, ratio, group.kernel_block, group.sharding.size, group.enabled)
            for group, ratio in zip(groups, ratios, strict=True)
        ]
        self.layout = torch.tensor(layout, dtype=torch.int64, device=device)
        self._mailbox = Mailbox(device) if device.type == "cuda" else None
        _plan_write(len(groups), 0, target)  # Compiles now, since a warm-up step may have nothing to write.

    def write(self, storage: Tensor, records: Records) -> None:
        program = _plan_write(len(self._groups), records.count, self._target)
        if self._mailbox is None:
            message = torch.frombuffer(records.message(), dtype=torch.int32)
            if not storage.is_cpu:  # An NPU's kernels cannot read host memory.
                message = message.pin_memory().to(storage.device, non_blocking=True)
            program(storage, self.layout, message)
        else:
            program(storage, self.layout, self._mailbox.fill(records.message()))
            self._mailbox.sent()

    def plan_gather(
        self, storage: Tensor, gathered: Tensor, idx_mapping: Tensor, rows: int
    ) -> Callable[[Tensor], None]:
        """A function of `idx_mapping` that fills the first `rows` rows of `gathered`."""
        shares = min(ceil_div(max(group.columns for group in self._groups), _TABLE_BLOCK), _MAX_ROW_SHARES)
        args = {
            **_TABLE_ARGS,
            "groups": len(self._groups),
            "shares": shares,
            "out_ptr": Pointer(2, torch.int32),
            "mapping_ptr": Pointer(3, idx_mapping.dtype),
            "mapping_stride": stride_of(idx_mapping),
            "requests": idx_mapping.shape[0],
            "table_rows": self._groups[0].rows,
        }
        launch = shared_out(kernel_tables.gather_tables, rows * len(self._groups) * shares, args, self._target)
        return partial(build_program(self._target, [launch]), storage, self.layout, gathered)


@lru_cache(maxsize=4096)
def _plan_write(groups: int, records: int, target: Target) -> Callable[..., None]:
    args = {
        **_TABLE_ARGS,
        "message_ptr": Pointer(2, torch.int32),
        "records": records,
        "GROUPS": groups,
        "GROUPS_BLOCK": max(next_pow2(groups), 8),
    }
    return build_program(target, [shared_out(kernel_tables.write_tables, records * groups, args, target)])
