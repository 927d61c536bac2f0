"""`BlockTables.compute_slot_mappings`, over vLLM's own tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import Implementation, Operator, planning
from tilestep._runtime.target import kernel_target
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.kv import torch_backend
from tilestep.kv.api import plan_groups
from tilestep.kv.arguments import (
    BATCH_FIELDS,
    AllGroupsCall,
    Group,
    Sharding,
    check_batch,
    check_blocks,
    check_sharding,
)

_OPERATOR = "compute_slot_mappings"


def install(settings: Settings, patches: Patches) -> None:
    """Replace the methods of vLLM's class."""
    tally.watch("slot_layers", _OPERATOR)
    stock, backend = symbols.BLOCK_TABLES.get(), settings.backend
    stock_compute = stock.compute_slot_mappings

    def record_tables(self: Any) -> None:
        """vLLM records its tables' addresses here, so ours are good for as long as its own."""
        try:
            self._tilestep_slots = _Slots(self, backend)
        except Unsupported as error:
            self._tilestep_slots = str(error)

    def compute_slot_mappings(
        self: Any,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        slots = getattr(self, "_tilestep_slots", "these tables were made before the plugin was loaded")
        destination = self.slot_mappings if out is None else out

        def ours() -> Tensor:
            if isinstance(slots, str):
                raise Unsupported(slots)
            slots.fill(idx_mapping, query_start_loc, positions, destination)
            return destination[:, :num_tokens_padded]

        if (result := tally.attempt(_OPERATOR, ours)) is not None:
            return result
        return stock_compute(self, idx_mapping, query_start_loc, positions, num_tokens_padded, out)

    patches.after(stock, "init_block_table_layout_tensors", record_tables)
    patches.set_methods(stock, compute_slot_mappings)


def count_layers(layers: Iterable[Any]) -> None:
    """Count the layers that have a cache. This part is not asked about each."""
    for layer in layers:
        if isinstance(layer, symbols.CACHED_LAYER.get()):
            tally.serve("slot_layers")


class _Slots:
    """One launch for all the KV groups of a vLLM `BlockTables`, although each group's table is its own tensor."""

    def __init__(self, owner: Any, backend: str | None) -> None:
        self._tables: list[Tensor] = [table.gpu for table in owner.block_tables]
        if not self._tables:
            raise Unsupported("the model has no KV groups")
        self._groups = _groups_of(owner, self._tables)
        self._base = min(self._tables, key=Tensor.data_ptr)
        self._target = kernel_target(backend, self._base.device)
        self._operator = Operator(
            AllGroupsCall,
            check=lambda call: check_batch(call, len(self._tables)),
            check_values=self._check_values,
            plan=self._plan,
            varying=BATCH_FIELDS,
            mutated=("out",),
        )
        # Compile now, for the dtypes that the model runner has. Its own warm-up may never ask for slots.
        starts, indices = (self._base.new_empty(2, dtype=dtype) for dtype in (torch.int32, torch.int64))
        with planning():
            self.fill(indices[:1], starts, indices[:1], owner.slot_mappings)

    def fill(self, idx_mapping: Tensor, query_start_loc: Tensor, positions: Tensor, out: Tensor) -> None:
        # vLLM may pass its whole positions buffer with a shorter destination.
        if positions.shape[0] > out.shape[-1]:
            positions = positions[: out.shape[-1]]
        self._operator(AllGroupsCall(
            block_table=self._base, query_start_loc=query_start_loc, positions=positions, idx_mapping=idx_mapping,
            out=out,
        ))  # fmt: skip

    def _plan(self, call: AllGroupsCall) -> Implementation:
        if self._target is None:
            return self._fill_with_torch
        # The kernel adds a 64-bit offset to one address, which reaches a table in any allocation.
        groups = [
            group._replace(offset=(table.data_ptr() - self._base.data_ptr()) // table.element_size())
            for group, table in zip(self._groups, self._tables, strict=True)
        ]
        return plan_groups(groups, None, self._target, call)

    def _fill_with_torch(self, call: AllGroupsCall) -> None:
        for group, table, slots in zip(self._groups, self._tables, call.out, strict=True):
            torch_backend.slot_mappings([group], call._replace(block_table=table, out=slots))

    def _check_values(self, call: AllGroupsCall) -> None:
        for group, table in zip(self._groups, self._tables, strict=True):
            torch_backend.check_slot_values([group], call._replace(block_table=table))


def _groups_of(owner: Any, tables: Sequence[Tensor]) -> list[Group]:
    """Each group, with its offset counted from its own table."""
    if len({(table.shape[0], table.stride(1), table.dtype, table.device) for table in tables}) > 1:
        raise Unsupported("the groups' tables differ in their rows, column stride, dtype or device")
    shared = check_sharding(owner.cp_size, owner.cp_rank, owner.cp_interleave)
    flags = zip(owner.dcp_sharded.tolist(), owner.slot_mapping_enabled.tolist(), strict=True)
    groups = []
    for table, block_size, (sharded, enabled) in zip(tables, owner.block_sizes, flags, strict=True):
        sharding = shared if sharded and enabled else Sharding()
        block = check_blocks(("the block size", "the block size"), block_size, None, sharding)
        (rows, columns), (row_stride, column_stride) = table.shape, table.stride()
        groups.append(Group(0, rows, columns, row_stride, column_stride, block, sharding, enabled))
    return groups
