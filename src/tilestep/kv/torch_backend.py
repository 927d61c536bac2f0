"""Slot mapping and table upkeep with no kernels.

Slots are worked out on the host in NumPy, whose small operations cost a fraction of PyTorch's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilestep._core.checks import INT32_MAX, check_start_values, refuse_values
from tilestep.kv.arguments import PAD_SLOT, GatherCall, Group, SlotCall, batch_rows
from tilestep.kv.staging import UNSET, StagedWrites

Array = NDArray[Any]


class _Lookup(NamedTuple):
    wanted: Array  # This rank should store the token.
    found: Array  # It is wanted, and the table has a column for it.
    entry: Array
    slot: Array


def _on_host(indices: Tensor) -> Array:
    """Copy indices into a NumPy array. Sharing their memory would keep the tensor from ever being resized."""
    return indices.to("cpu", torch.int64, copy=True).numpy()


def token_requests(call: SlotCall) -> Array:
    """Each token's table row, or -1."""
    rows = batch_rows(call)
    starts = _on_host(call.query_start_loc)[: rows + 1]
    owners = np.full(rows + 2, -1)
    owners[1:-1] = np.arange(rows) if call.idx_mapping is None else _on_host(call.idx_mapping)
    if starts.min() < 0:  # Engines pad the list with -1. A row that ends there is padding.
        padded = np.flatnonzero(starts[1:] < 0) + 1
        starts[padded], owners[padded] = INT32_MAX, -1
    return owners[starts.searchsorted(np.arange(call.positions.shape[0]), "right")]


def _look_up(storage: Tensor, group: Group, request: Array, position: Array) -> _Lookup:
    wanted = (request | position) >= 0 if group.enabled else np.zeros_like(position, bool)
    size, rank, interleave = group.sharding
    if size > 1:
        # The interleave divides the block size, so whole turns can be counted without regard to blocks.
        turn = position // interleave
        wanted &= turn % size == rank
        position = turn // size * interleave + position % interleave
    column = position // group.kernel_block
    found = wanted & (request < group.rows) & (column < group.columns)
    if group.rows and group.columns:
        entry = _on_host(group.view(storage)[torch.from_numpy(request * found), torch.from_numpy(column * found)])
    else:
        entry = np.zeros_like(position)
    return _Lookup(wanted, found, entry, (entry - column) * group.kernel_block + position)


def _too_large(lookup: _Lookup, out_dtype: torch.dtype) -> Array:
    too_large = lookup.entry > INT32_MAX
    return too_large | (lookup.slot > INT32_MAX) if out_dtype == torch.int32 else too_large


def slot_mappings(groups: Sequence[Group], call: SlotCall) -> None:
    request, position, out = token_requests(call), _on_host(call.positions), call.out
    slots = np.full(out.shape, PAD_SLOT, np.int64)
    for group, row in zip(groups, np.atleast_2d(slots)[:, : len(position)], strict=True):
        lookup = _look_up(call.block_table, group, request, position)
        np.copyto(row, lookup.slot, where=lookup.found & (lookup.entry >= 0) & ~_too_large(lookup, out.dtype))
    out.copy_(torch.from_numpy(slots))


def check_slot_values(groups: Sequence[Group], call: SlotCall) -> None:
    check_start_values(call.query_start_loc[: batch_rows(call) + 1], call.positions.shape[0])
    request, position = token_requests(call), _on_host(call.positions)
    dtype = torch.int64 if call.out is None else call.out.dtype

    def refuse(name: str, values: Array, wrong: Array, expected: str) -> None:
        refuse_values(name, torch.from_numpy(values), torch.from_numpy(wrong), expected)

    for group in groups:
        refuse("idx_mapping, by token, ", request, request >= group.rows, f"a row below {group.rows}")
        lookup = _look_up(call.block_table, group, request, position)
        missing = lookup.wanted & (~lookup.found | (lookup.entry == UNSET))
        refuse("positions", position, missing, "a position within its request's blocks")
        too_large = lookup.found & _too_large(lookup, dtype)
        refuse("positions", position, too_large, f"one whose block id fits int32 and whose slot fits {dtype}")


def write_tables(groups: Sequence[Group], ratios: Sequence[int], storage: Tensor, records: StagedWrites) -> None:
    message = torch.frombuffer(records.message(), dtype=torch.int32).to(storage.device, torch.int64)
    headers = message[: records.count * records.header_size].view(records.count, -1)
    headers = headers[headers[:, 0] >= 0]
    request, clears, source = headers[:, 0], headers[:, 1] != 0, headers[:, 2] + len(records.headers)
    for index, (group, ratio) in enumerate(zip(groups, ratios, strict=True)):
        table = group.view(storage)
        start, end = headers[:, 3 + index], headers[:, 3 + len(groups) + index]
        if clears.any():
            tails = torch.arange(group.columns, device=storage.device) >= end[clears, None] * ratio
            table[request[clears]] = table[request[clears]].masked_fill(tails, UNSET)
        counts = (end - start) * ratio
        record = torch.repeat_interleave(counts)
        step = torch.arange(len(record), device=storage.device) - (counts.cumsum(0) - counts)[record]
        ids = message[source[record] + step // ratio] * ratio + step % ratio
        table[request[record], start[record] * ratio + step] = ids.int()
        source = source + end - start


def gather_tables(groups: Sequence[Group], call: GatherCall) -> None:
    rows = call.num_reqs_padded
    request = torch.nn.functional.pad(call.idx_mapping.long(), (0, rows - len(call.idx_mapping)), value=-1)
    for group in groups:
        real = (request >= 0) & (request < group.rows)
        entries = group.view(call.tables)[request * real]
        group.view(call.gathered)[:rows] = entries.masked_fill_((entries == UNSET) | ~real[:, None], 0)
