"""Turning the upkeep of block tables into kernel launches."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._runtime.launch import pointer, stride_of
from tilestep._runtime.operator import Operator, planning
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.kv import kernel_tables
from tilestep.kv.arguments import GatherCall, Group
from tilestep.kv.staging import PinnedBufferPool, StagedWrites

_BLOCK = 1024
_MAX_JOBS_PER_ROW = 64


class _WriteCall(NamedTuple):
    tables: Tensor
    layout: Tensor
    message: Tensor
    num_records: int


class TableWriter:
    """The launcher that applies staged writes to the tables of one `BlockTables`."""

    def __init__(self, groups: Sequence[Group], ratios: Sequence[int], tables: Tensor, target: Target) -> None:
        layout = [
            (group.offset, group.columns, ratio, group.kernel_block, group.sharding.size, group.enabled)
            for group, ratio in zip(groups, ratios, strict=True)
        ]
        self._tables, self.layout = tables, torch.tensor(layout, dtype=torch.int64, device=tables.device)
        self._pinned = PinnedBufferPool(tables.device) if tables.is_cuda else None
        self._write = Operator(_WriteCall, plan=partial(_plan_write, target), varying=("message", "num_records"))
        # This compiles now, since a warm-up step may have nothing to write.
        with planning():
            self._write(_WriteCall(tables, self.layout, torch.empty(0, dtype=torch.int32, device="cpu"), 0))

    def __call__(self, records: StagedWrites) -> None:
        if self._pinned is not None:
            message = self._pinned.fill(records.message())
        else:
            message = torch.frombuffer(records.message(), dtype=torch.int32)
            if not self._tables.is_cpu:  # An NPU's kernels cannot read host memory.
                message = message.pin_memory().to(self._tables.device, non_blocking=True)
        self._write(_WriteCall(self._tables, self.layout, message, records.count))
        if self._pinned is not None:
            self._pinned.sent()


def _plan_write(target: Target, call: _WriteCall) -> Pipeline:
    groups = call.layout.shape[0]
    args = {
        "table_ptr": pointer(call.tables),
        "layout_ptr": pointer(call.layout),
        "message_ptr": pointer(call.message),
        "num_records": call.num_records,
        "GROUPS": groups,
        "GROUPS_BLOCK": max(next_pow2(groups), 8),
        "BLOCK": _BLOCK,
    }
    pipeline = Pipeline(target, call.tables.device)
    pipeline.add(grid_stride_launch(kernel_tables.write_tables, call.num_records * groups, args, target))
    return pipeline


def plan_gather(groups: Sequence[Group], target: Target, call: GatherCall) -> Pipeline:
    jobs_per_row = min(ceil_div(max(group.columns for group in groups), _BLOCK), _MAX_JOBS_PER_ROW)
    args = {
        "table_ptr": pointer(call.tables),
        "layout_ptr": pointer(call.layout),
        "out_ptr": pointer(call.gathered),
        "idx_mapping_ptr": pointer(call.idx_mapping),
        "idx_mapping_stride": stride_of(call.idx_mapping),
        "groups": len(groups),
        "jobs_per_row": jobs_per_row,
        "num_reqs": call.idx_mapping.shape[0],
        "table_rows": groups[0].rows,
        "BLOCK": _BLOCK,
    }
    pipeline, jobs = Pipeline(target, call.tables.device), call.num_reqs_padded * len(groups) * jobs_per_row
    pipeline.add(grid_stride_launch(kernel_tables.gather_tables, jobs, args, target))
    return pipeline
