"""The public slot-mapping function."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tilestep._core.operator import Operator, Run, register, run_program
from tilestep._core.target import Target, kernel_target
from tilestep.kv import pytorch
from tilestep.kv.calls import Group, OneGroup, SlotCall, check_one_group, group_of, new_slots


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
    call = OneGroup(
        block_table,
        block_size,
        query_start_loc,
        positions,
        idx_mapping,
        kernel_block_size,
        cp_size,
        cp_rank,
        cp_interleave,
        gather,
        out,
        backend,
    )
    if torch.compiler.is_compiling():
        out = new_slots(call) if out is None else out
        _slots_op(*tuple(call)[:-2], out, backend)
        return out
    return _slots(call)


def prepare_slots(
    groups: Sequence[Group], gather: str | None, target: Target | None, call: SlotCall, out: Tensor
) -> Run:
    if target is None:
        return partial(pytorch.slot_mappings, groups)
    from tilestep.kv import launchers

    return run_program(launchers.plan_slots(groups, call, out, gather, target))


def _prepare(call: OneGroup, out: Tensor) -> Run:
    return prepare_slots([group_of(call)], call.gather, kernel_target(call.backend, out.device), call, out)


def _check_values(call: OneGroup) -> None:
    pytorch.check_slot_values([group_of(call)], call)


_slots = Operator(check_one_group, _check_values, new_slots, _prepare, written=("out",))
_slots_op = register(
    "compute_slot_mapping",
    "Tensor block_table, SymInt block_size, Tensor query_start_loc, Tensor positions, Tensor? idx_mapping, "
    "SymInt? kernel_block_size, SymInt cp_size, SymInt cp_rank, SymInt cp_interleave, str? gather, Tensor(a!) out, "
    "str? backend",
    lambda *arguments: _slots(OneGroup(*arguments)),
)
