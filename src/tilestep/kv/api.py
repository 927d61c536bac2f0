"""The public slot-mapping function."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import Target, kernel_target
from tilestep.kv import torch_backend
from tilestep.kv.arguments import BATCH_FIELDS, Group, OneGroupCall, SlotCall, check_one_group, group_of, new_slots
from tilestep.kv.launcher import plan_slots


def compute_slot_mapping(
    block_table: Tensor,
    block_size: int,
    query_start_loc: Tensor,
    positions: Tensor,
    *,
    idx_mapping: Tensor | None = None,
    kernel_block_size: int | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    cp_interleave: int = 1,
    gather: str | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Turn token positions into KV-cache slots, for one KV group.

    block_table is [requests, blocks] and holds kernel blocks. Batch row i has the tokens `query_start_loc[i:i + 2]`
    and uses table row `idx_mapping[i]` (default i). The slot is -1 for a negative row, position or entry, for a
    token that another context-parallel rank owns, past the end of a row, and from the last token to the end of `out`.

    Returns `out` (int64 or int32), or a new int64 tensor as long as `positions`.
    `gather` forces the kernels' "direct" or "windowed" table lookup; the results are equal.
    """
    return _operator(OneGroupCall(
        block_table=block_table, block_size=block_size, query_start_loc=query_start_loc, positions=positions,
        idx_mapping=idx_mapping, kernel_block_size=kernel_block_size, cp_size=cp_size, cp_rank=cp_rank,
        cp_interleave=cp_interleave, gather=gather, out=out, backend=backend,
    ))  # fmt: skip


def plan_groups(groups: Sequence[Group], gather: str | None, target: Target | None, call: SlotCall) -> Implementation:
    """Plan the slots of these groups, whose tables lie at their offsets from `call.block_table`."""
    if target is None:
        return partial(torch_backend.slot_mappings, groups)
    return plan_slots(groups, call, gather, target)


def _plan(call: OneGroupCall) -> Implementation:
    if (target := kernel_target(call.backend, call.block_table.device)) is None:
        return lambda given: torch_backend.slot_mappings([group_of(given)], given)
    return plan_groups([group_of(call)], call.gather, target, call)


_operator = Operator(
    OneGroupCall,
    name="compute_slot_mapping",
    check=check_one_group,
    check_values=lambda call: torch_backend.check_slot_values([group_of(call)], call),
    plan=_plan,
    varying=(*BATCH_FIELDS, "block_table"),
    outputs={"out": lambda call: new_slots(call.positions)},
    mutated=("out",),
)
