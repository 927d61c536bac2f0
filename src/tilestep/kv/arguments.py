"""The arguments of a slot-mapping call, and what makes them valid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INDICES, MAX_COUNT, Unsupported, check_int, check_optional, check_tensor

PAD_SLOT = -1
GATHERS = ("direct", "windowed")


class Sharding(NamedTuple):
    """How context parallelism shards a sequence: the ranks store `interleave` tokens each, in turn."""

    size: int = 1
    rank: int = 0
    interleave: int = 1


class Group(NamedTuple):
    """One KV group: where its table lies, in elements from the start of `block_table`, and how to read it."""

    offset: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    kernel_block: int
    sharding: Sharding
    enabled: bool = True

    def view(self, storage: Tensor) -> Tensor:
        strides = (self.row_stride, self.column_stride)
        return storage.as_strided((self.rows, self.columns), strides, storage.storage_offset() + self.offset)


class OneGroupCall(NamedTuple):
    """A call of `compute_slot_mapping`."""

    block_table: Tensor
    block_size: int
    query_start_loc: Tensor
    positions: Tensor
    idx_mapping: Tensor | None
    kernel_block_size: int | None
    cp_size: int
    cp_rank: int
    cp_interleave: int
    gather: str | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None


class AllGroupsCall(NamedTuple):
    """A call of `BlockTables.compute_slot_mappings`."""

    block_table: Tensor
    query_start_loc: Tensor
    positions: Tensor
    idx_mapping: Tensor | None
    out: Tensor
    layout: Tensor | None = None  # The groups, for a kernel that reads them on the device.


class GatherCall(NamedTuple):
    """A call of `BlockTables.gather_block_tables`."""

    tables: Tensor
    gathered: Tensor
    layout: Tensor | None
    idx_mapping: Tensor
    num_reqs_padded: int


SlotCall = OneGroupCall | AllGroupsCall
BATCH_FIELDS = ("query_start_loc", "positions", "idx_mapping", "out")


def batch_rows(call: SlotCall) -> int:
    return call.query_start_loc.shape[0] - 1 if call.idx_mapping is None else call.idx_mapping.shape[0]


def check_sharding(size: int, rank: int, interleave: int) -> Sharding:
    size = check_int("cp_size", size, 1, 2**16)
    return Sharding(size, check_int("cp_rank", rank, 0, size - 1), check_int("cp_interleave", interleave, 1, MAX_COUNT))


def check_blocks(names: tuple[str, str], block: int, kernel_block: int | None, sharding: Sharding) -> int:
    """Check an allocation block size and its kernel block size, and return the latter."""
    block = check_int(names[0], block, 1, MAX_COUNT)
    kernel_block = block if kernel_block is None else check_int(names[1], kernel_block, 1, MAX_COUNT)
    if block % kernel_block:
        raise Unsupported(f"{names[1]} is {kernel_block}; expected a divisor of {names[0]}, which is {block}")
    if sharding.size > 1 and block % sharding.interleave:
        raise Unsupported(f"cp_interleave is {sharding.interleave}; expected a divisor of {names[0]}, which is {block}")
    return kernel_block


def check_gather(gather: object) -> None:
    if gather is not None and gather not in GATHERS:
        raise Unsupported(f'gather is {gather!r}; expected None, "direct" or "windowed"')


def check_batch(call: SlotCall, *leading: int) -> None:
    """Check the index tensors, and that `out` is [*leading, at least as many as positions]."""
    device = call.block_table.device
    check_tensor("positions", call.positions, INDICES, ("tokens",), device=device)
    check_tensor("query_start_loc", call.query_start_loc, INDICES, ("rows + 1",), device=device)
    check_optional("idx_mapping", call.idx_mapping, INDICES, ("rows",), device=device)
    check_optional("out", call.out, INDICES, (*leading, "tokens"), device=device)
    starts, tokens = call.query_start_loc.shape[0], call.positions.shape[0]
    check_int("the length of query_start_loc", starts, 1, MAX_COUNT)
    if starts <= batch_rows(call):
        raise Unsupported(
            f"query_start_loc has {starts} entries; idx_mapping's {batch_rows(call)} rows need {batch_rows(call) + 1}"
        )
    room = check_int("the number of slots", tokens if call.out is None else call.out.shape[-1], 0, MAX_COUNT)
    if tokens > room:
        raise Unsupported(f"positions has {tokens} tokens, but the destination (out, or the buffer) holds {room}")


def check_gather_call(max_num_reqs: int, call: GatherCall) -> None:
    check_tensor("idx_mapping", call.idx_mapping, INDICES, ("rows",), device=call.tables.device)
    num_reqs = check_int("the length of idx_mapping", call.idx_mapping.shape[0], 0, max_num_reqs)
    check_int("num_reqs_padded", call.num_reqs_padded, num_reqs, max_num_reqs)


def check_one_group(call: OneGroupCall) -> None:
    check_tensor("block_table", call.block_table, INDICES, ("requests", "blocks"))
    for size in call.block_table.shape:
        check_int("a side of block_table", size, 0, MAX_COUNT)
    check_gather(call.gather)
    check_batch(call)
    group_of(call)


def group_of(call: OneGroupCall) -> Group:
    sharding = check_sharding(call.cp_size, call.cp_rank, call.cp_interleave)
    block = check_blocks(("block_size", "kernel_block_size"), call.block_size, call.kernel_block_size, sharding)
    (rows, columns), (row_stride, column_stride) = call.block_table.shape, call.block_table.stride()
    return Group(0, rows, columns, row_stride, column_stride, kernel_block=block, sharding=sharding)


def new_slots(positions: Tensor) -> Tensor:
    return torch.empty_like(positions, dtype=torch.int64, memory_format=torch.contiguous_format)
