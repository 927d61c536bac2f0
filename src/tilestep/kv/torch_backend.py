"""Slot mapping and table upkeep in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INT32_MAX, check_start_values, refuse_values
from tilestep.kv.arguments import PAD_SLOT, GatherCall, Group, SlotCall, batch_rows
from tilestep.kv.staging import UNSET, Records


class _Lookup(NamedTuple):
    wanted: Tensor  # This rank should store the token.
    found: Tensor  # It is wanted, and the table has a column for it.
    entry: Tensor
    slot: Tensor


def token_requests(call: SlotCall) -> Tensor:
    """Each token's table row, or -1."""
    rows = batch_rows(call)
    given = call.query_start_loc[: rows + 1].long()
    # Engines pad the list with -1. A row that ends there is padding.
    padded = given[1:] < 0
    starts = torch.cat([given[:1], given[1:].masked_fill(padded, INT32_MAX)])
    tokens = torch.arange(call.positions.shape[0], device=starts.device)
    owners = torch.arange(rows, device=starts.device) if call.idx_mapping is None else call.idx_mapping.long()
    return torch.nn.functional.pad(owners.masked_fill(padded, -1), (1, 1), value=-1)[
        torch.searchsorted(starts, tokens, right=True)
    ]


def _look_up(storage: Tensor, group: Group, request: Tensor, position: Tensor) -> _Lookup:
    wanted = (request >= 0) & (position >= 0) & group.enabled
    size, rank, interleave = group.sharding
    if size > 1:
        # The interleave divides the block size, so whole turns can be counted without regard to blocks.
        turn = position // interleave
        wanted &= turn % size == rank
        position = turn // size * interleave + position % interleave
    column = position // group.kernel_block
    found = wanted & (request < group.rows) & (column < group.columns)
    if group.rows and group.columns:
        entry = group.view(storage)[request * found, column * found].long()
    else:
        entry = torch.zeros_like(position)
    return _Lookup(wanted, found, entry, entry * group.kernel_block + (position - column * group.kernel_block))


def _too_large(lookup: _Lookup, out_dtype: torch.dtype) -> Tensor:
    return (lookup.entry > INT32_MAX) | (lookup.slot > torch.iinfo(out_dtype).max)


def slot_mappings(groups: Sequence[Group], call: SlotCall) -> None:
    request, position, out = token_requests(call), call.positions.long(), call.out
    for group, slots in zip(groups, torch.atleast_2d(out), strict=True):
        lookup = _look_up(call.block_table, group, request, position)
        valid = lookup.found & (lookup.entry >= 0) & ~_too_large(lookup, out.dtype)
        slots[: len(position)] = torch.where(valid, lookup.slot, PAD_SLOT)
        slots[len(position) :] = PAD_SLOT


def check_slot_values(groups: Sequence[Group], call: SlotCall) -> None:
    check_start_values(call.query_start_loc[: batch_rows(call) + 1], call.positions.shape[0])
    request, position = token_requests(call), call.positions.long()
    dtype = torch.int64 if call.out is None else call.out.dtype
    for group in groups:
        refuse_values("idx_mapping, by token, ", request, request >= group.rows, f"a row below {group.rows}")
        lookup = _look_up(call.block_table, group, request, position)
        missing = lookup.wanted & (~lookup.found | (lookup.entry == UNSET))
        refuse_values("positions", position, missing, "a position within its request's blocks")
        too_large = lookup.found & _too_large(lookup, dtype)
        refuse_values("positions", position, too_large, f"one whose block id fits int32 and whose slot fits {dtype}")


def write_tables(groups: Sequence[Group], ratios: Sequence[int], storage: Tensor, records: Records) -> None:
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
