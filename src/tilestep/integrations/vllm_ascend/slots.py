"""The `slots` part: `AscendBlockTables.compute_slot_mappings`, over the engine's own tables."""

import logging
from collections.abc import Collection, Iterator
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.self_check import Trial, preserved
from tilestep.integrations.vllm_ascend import symbols
from tilestep.integrations.vllm_ascend.part import BACKEND, Part
from tilestep.kv.api import compute_slot_mapping
from tilestep.kv.arguments import PAD_SLOT

_LAYERS, _CALLS = "slot_layers", "compute_slot_mappings"
_CHECKED_ROWS, _CHECKED_PROMPT = 4, 300


class _Group(NamedTuple):
    """How one KV group turns positions into slots."""

    enabled: bool
    block_size: int
    cp_size: int = 1
    cp_rank: int = 0
    cp_interleave: int = 1


class Slots(Part):
    """Each KV group takes a launch, since its table is a tensor of its own."""

    def install(self, patches: Patches) -> None:
        self.tally.watch(_LAYERS, _CALLS)
        self._stock = stock = symbols.BLOCK_TABLES.get().compute_slot_mappings

        @wraps(stock)
        def compute_slot_mappings(owner: Any, *arguments: Any, **keywords: Any) -> Tensor:
            def ours() -> Tensor:
                if not hasattr(owner, "_tilestep"):
                    raise Unsupported("these block tables have not passed the self-check")
                return _compute(owner._tilestep, owner, *arguments, **keywords)

            result = self.tally.attempt(_CALLS, ours, logging.INFO)
            return stock(owner, *arguments, **keywords) if result is None else result

        patches.set_methods(symbols.BLOCK_TABLES.get(), compute_slot_mappings)

    def take_layers(self, layers: Collection[Any], runner: Any) -> None:
        for layer in layers:
            if isinstance(layer, symbols.CACHED_LAYER.get()):
                self.tally.attempt(_LAYERS, partial(self._take, getattr(runner, "block_tables", None)), logging.INFO)

    def _take(self, owner: Any) -> None:
        if hasattr(owner, "_tilestep"):
            return
        if type(owner) is not symbols.BLOCK_TABLES.get():
            raise Unsupported(f"the model runner's block tables are a {type(owner).__name__}")
        if missing := [name for name in symbols.BLOCK_TABLE_FIELDS if not hasattr(owner, name)]:
            raise Unsupported(f"the block tables have no {missing[0]}")
        if not owner.block_tables:
            raise Unsupported("the model has no KV groups")
        sharding = owner.cp_size, owner.cp_rank, owner.cp_interleave
        flags = zip(owner.slot_mapping_enabled.tolist(), owner.block_sizes, owner.dcp_sharded.tolist(), strict=True)
        groups = tuple(_Group(on, size, *(sharding if on and sharded else ())) for on, size, sharded in flags)
        rows = [table.gpu[:_CHECKED_ROWS] for table in owner.block_tables]
        with torch.inference_mode(), preserved(rows):
            kind = groups, tuple(each.shape for each in rows)
            self.check.require("slot mapping", kind, partial(self._trials, groups, owner, rows), tolerance=0)
        owner._tilestep = groups

    def _trials(self, groups: tuple[_Group, ...], owner: Any, rows: list[Tensor]) -> Iterator[Trial]:
        """The engine's kernel reads its tables by their addresses, so both sides use the real tables' first rows."""
        for index, each in enumerate(rows):
            each.copy_(torch.arange(each.numel(), dtype=each.dtype).view(each.shape) * 7 % 1009 + index + 1)
        reaches = (each.shape[1] * group.block_size for each, group in zip(rows, groups, strict=True) if group.enabled)
        reach, requests = min(reaches, default=1), [*reversed(range(len(rows[0]))), -1]  # The last one is padding.
        as_tensor = partial(torch.tensor, device=rows[0].device)
        for step, length in (("a decode step", 1), ("a prefill", min(_CHECKED_PROMPT, reach))):
            firsts = [(reach - length) // (row + 1) for row in range(len(requests))]
            positions = [first + offset for first in firsts for offset in range(length)]
            starts = as_tensor(range(0, len(positions) + 1, length), dtype=torch.int32)
            out = owner.slot_mappings.new_zeros(len(groups), len(positions) + 3)
            batch = owner, as_tensor(requests), starts, as_tensor(positions), out.shape[1], out
            ours, theirs = partial(_compute, groups, *batch), partial(self._stock, *batch)
            yield Trial(step=f"{step} of {len(positions)} tokens", ours=ours, theirs=theirs, states=[out])


def _compute(
    groups: tuple[_Group, ...],
    owner: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """The tables are looked up at each call, since waking from sleep may bring new ones."""
    out = owner.slot_mappings if out is None else out
    positions = positions[: out.shape[1]]  # The engine may pass its whole buffer with a shorter destination.
    for group, table, slots in zip(groups, owner.block_tables, out, strict=True):
        if group.enabled:
            compute_slot_mapping(
                table.gpu, group.block_size, query_start_loc, positions, idx_mapping=idx_mapping, cp_size=group.cp_size,
                cp_rank=group.cp_rank, cp_interleave=group.cp_interleave, out=slots, backend=BACKEND,
            )  # fmt: skip
        else:
            slots.fill_(PAD_SLOT)
    return out[:, :num_tokens_padded]
