"""An engine's block tables, for every KV group."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilestep._core.checks import INDICES, MAX_COUNT, check_flag, check_int, check_tensor, refuse_values
from tilestep._core.intmath import round_up
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import Target, kernel_target
from tilestep.kv import torch_backend
from tilestep.kv.api import plan_groups
from tilestep.kv.arguments import (
    BATCH_FIELDS,
    PAD_SLOT,
    AllGroupsCall,
    GatherCall,
    Group,
    Sharding,
    check_batch,
    check_blocks,
    check_gather,
    check_gather_call,
    check_sharding,
)
from tilestep.kv.staging import UNSET, StagedWrites

_MAX_GROUPS = 256
# Tables and rows of slots start on 128 bytes, which some attention kernels assume.
_ALIGNED_ENTRIES = 32


class BlockTables:
    """Each request's blocks in each KV group, with the buffers that a forward pass reads.

    `block_sizes` and `max_num_blocks_per_group` count allocation blocks; the tables hold kernel blocks.
    Buffers are allocated once and never move, so a captured graph may keep them. Use one object from one thread.
    """

    @torch.inference_mode(False)  # Buffers made in that mode could not be written outside it.
    def __init__(
        self,
        block_sizes: Sequence[int],
        max_num_reqs: int,
        max_num_batched_tokens: int,
        max_num_blocks_per_group: Sequence[int],
        device: torch.device | str | int,
        kernel_block_sizes: Sequence[int] | None = None,
        cp_size: int = 1,
        cp_rank: int = 0,
        cp_interleave: int = 1,
        *,
        slot_mapping_enabled: Sequence[bool] | None = None,
        dcp_sharded: Sequence[bool] | None = None,
        slot_dtype: torch.dtype = torch.int64,
        gather: str | None = None,
        backend: str | None = None,
    ) -> None:
        self.max_num_reqs = check_int("max_num_reqs", max_num_reqs, 1, 2**20)
        self.max_num_batched_tokens = check_int("max_num_batched_tokens", max_num_batched_tokens, 1, MAX_COUNT)
        if slot_dtype not in INDICES:
            raise TypeError(f"slot_dtype is {slot_dtype}; expected torch.int32 or torch.int64")
        check_gather(gather)
        self.block_sizes = _per_group("block_sizes", block_sizes, None)
        count = self.num_kv_cache_groups = check_int("the number of groups", len(self.block_sizes), 0, _MAX_GROUPS)
        capacities = _per_group("max_num_blocks_per_group", max_num_blocks_per_group, count)
        self._groups, size = _lay_out(
            self.max_num_reqs,
            check_sharding(cp_size, cp_rank, cp_interleave),
            self.block_sizes,
            _per_group(
                "kernel_block_sizes", self.block_sizes if kernel_block_sizes is None else kernel_block_sizes, count
            ),
            capacities,
            _flags("slot_mapping_enabled", slot_mapping_enabled, count),
            _flags("dcp_sharded", dcp_sharded, count),
        )
        self.kernel_block_sizes = [group.kernel_block for group in self._groups]
        self._ratios = [int(b) // k for b, k in zip(self.block_sizes, self.kernel_block_sizes, strict=True)]
        self.device = _resolve(device)
        target = kernel_target(backend, self.device)

        self._storage = torch.full((size,), UNSET, dtype=torch.int32, device=self.device)
        self._gathered = torch.zeros_like(self._storage)
        self.input_block_tables = tuple(group.view(self._gathered) for group in self._groups)
        room = round_up(self.max_num_batched_tokens, _ALIGNED_ENTRIES)
        slots = torch.full((count, room), PAD_SLOT, dtype=slot_dtype, device=self.device)
        self.slot_mappings = slots[:, : self.max_num_batched_tokens]

        self._records = StagedWrites(self.max_num_reqs, capacities, self._ratios)
        self._write: Callable[[StagedWrites], None]
        self._layout: Tensor | None = None
        if target is None or not count:
            target, self._write = None, partial(torch_backend.write_tables, self._groups, self._ratios, self._storage)
        else:
            from tilestep.kv.table_launcher import TableWriter

            writer = TableWriter(self._groups, self._ratios, self._storage, target)
            self._write, self._layout = writer, writer.layout
        # The GPU's slot kernel has the groups compiled in, and one more tensor would slow every eager call.
        self._slot_layout = self._layout if target and target.ascend else None
        self._gather = Operator(
            GatherCall,
            check=partial(check_gather_call, self.max_num_reqs),
            check_values=partial(_check_gather_values, self.max_num_reqs, self._records),
            plan=partial(_plan_gather, self._groups, target),
            varying=("idx_mapping", "num_reqs_padded"),
        )
        self._slots = Operator(
            AllGroupsCall,
            check=lambda call: check_batch(call, count),
            check_values=partial(_check_slot_values, self._groups, self._records),
            plan=partial(plan_groups, self._groups, gather, target),
            varying=BATCH_FIELDS,
            mutated=("out",),
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a BlockTables cannot be copied or pickled: its launches are bound to its buffers")

    def append_block_ids(self, req_index: int, new_block_ids: Sequence[Sequence[int]], overwrite: bool) -> None:
        """Stage more blocks for a request, one list per group; with `overwrite` they replace those that it has.

        Nothing reaches the device until `apply_staged_writes`. If this raises, nothing has changed.
        """
        if type(req_index) is not int or not 0 <= req_index < self.max_num_reqs:
            req_index = check_int("req_index", req_index, 0, self.max_num_reqs - 1)
        if type(overwrite) is not bool:
            overwrite = check_flag("overwrite", overwrite)
        self._records.append(req_index, new_block_ids, overwrite)

    def apply_staged_writes(self) -> None:
        """Send the staged blocks to the device, in stream order. Earlier steps may still be running."""
        if self._storage.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "apply_staged_writes cannot be captured in a CUDA graph, whose replays would not see newly staged "
                "blocks; call it before each replay"
            )
        if self._records.headers:
            self._write(self._records)
            self._records.clear()

    def gather_block_tables(self, idx_mapping: Tensor, num_reqs_padded: int) -> tuple[Tensor, ...]:
        """Each group's table in batch order, [num_reqs_padded, blocks]. Padding rows and the tails of rows are 0."""
        self._gather(GatherCall(self._storage, self._gathered, self._layout, idx_mapping, num_reqs_padded))
        return tuple([table[:num_reqs_padded] for table in self.input_block_tables])

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor | None,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        """Slots for every group, as the view [:, :num_tokens_padded] of `out` or of `slot_mappings`.

        The whole destination is written: -1 from the last token on, and past a request's blocks.
        """
        if out is None:
            out = self.slot_mappings
        else:
            check_tensor("out", out, INDICES, (self.num_kv_cache_groups, "tokens"))
        if type(num_tokens_padded) is not int or not 0 <= num_tokens_padded <= out.shape[1]:
            num_tokens_padded = check_int("num_tokens_padded", num_tokens_padded, 0, out.shape[1])
        self._slots(AllGroupsCall(self._storage, query_start_loc, positions, idx_mapping, out, self._slot_layout))
        return out.narrow(1, 0, num_tokens_padded)

    def get_dummy_block_tables(self, num_reqs: int) -> tuple[Tensor, ...]:
        """The buffers that `gather_block_tables` returns, zeroed, for warm-up and graph capture."""
        num_reqs = check_int("num_reqs", num_reqs, 0, self.max_num_reqs)
        return tuple(table[:num_reqs].zero_() for table in self.input_block_tables)

    def get_dummy_slot_mappings(self, num_tokens: int) -> Tensor:
        """The buffer that `compute_slot_mappings` returns, all of it set to -1, for warm-up and graph capture."""
        num_tokens = check_int("num_tokens", num_tokens, 0, self.max_num_batched_tokens)
        return self.slot_mappings.fill_(PAD_SLOT)[:, :num_tokens]


def _check_gather_values(max_num_reqs: int, records: StagedWrites, call: GatherCall) -> None:
    refuse_values("idx_mapping", call.idx_mapping, call.idx_mapping >= max_num_reqs, f"a row below {max_num_reqs}")
    records.check_applied("idx_mapping", call.idx_mapping)


def _check_slot_values(groups: Sequence[Group], records: StagedWrites, call: AllGroupsCall) -> None:
    records.check_applied("idx_mapping, by token, ", torch.from_numpy(torch_backend.token_requests(call)))
    torch_backend.check_slot_values(groups, call)


def _plan_gather(groups: Sequence[Group], target: Target | None, call: GatherCall) -> Implementation:
    if target is None:
        return partial(torch_backend.gather_tables, groups)
    from tilestep.kv.table_launcher import plan_gather

    return plan_gather(groups, target, call)


def _resolve(device: torch.device | str | int) -> torch.device:
    """The device with its index, as a tensor on it reports it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ValueError, ImportError) as error:
        raise ValueError(f"device is {device!r}; expected a device that this torch can use ({error})") from error


def _per_group(name: str, values: Any, count: int | None) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list with an entry per KV group, got {type(values).__name__}")
    if count is not None and len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries; expected {count}, one per entry of block_sizes")
    return list(values)


def _flags(name: str, values: Sequence[bool] | None, count: int) -> list[bool]:
    return [True] * count if values is None else [check_flag(name, value) for value in _per_group(name, values, count)]


def _lay_out(requests: int, sharding: Sharding, *settings: Sequence[Any]) -> tuple[list[Group], int]:
    """Place every group's table in one buffer, and return the groups and the buffer's size."""
    groups, size = [], 0
    for index, (block, kernel_block, capacity, enabled, sharded) in enumerate(zip(*settings, strict=True)):
        own = sharding if sharded else Sharding()
        kernel_block = check_blocks((f"block_sizes[{index}]", f"kernel_block_sizes[{index}]"), block, kernel_block, own)
        ratio = int(block) // kernel_block
        columns = check_int(f"max_num_blocks_per_group[{index}]", capacity, 0, MAX_COUNT // ratio) * ratio
        groups.append(Group(
            offset=size, rows=requests, columns=columns, row_stride=columns, column_stride=1,
            kernel_block=kernel_block, sharding=own, enabled=enabled,
        ))  # fmt: skip
        size += round_up(requests * columns, _ALIGNED_ENTRIES)
    return groups, size
