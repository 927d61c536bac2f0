"""Cases for slot mapping, through `BlockTables`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep.harness.cases import Arguments, Case, PackedCase, Random, first_sequences, require_close, starts_of
from tilestep.harness.families.slots import oracle
from tilestep.kv.api import compute_slot_mapping
from tilestep.kv.block_tables import BlockTables


@dataclass(frozen=True)
class SlotCase(PackedCase):
    family: ClassVar[str] = "slots"
    spare_blocks: ClassVar[int] = 0

    label: str
    lengths: Sequence[int]
    block_sizes: Sequence[int] = (16,)
    kernel_block_sizes: Sequence[int] | None = None
    padded: int = 0  # The least length of the destination.
    context: int = 1024  # A request has up to this many earlier tokens.
    cp: tuple[int, int, int] = (1, 0, 1)
    replicated: Sequence[int] = ()  # The groups that context parallelism does not shard.
    disabled: Sequence[int] = ()  # The groups that map no slots.
    dummies: Sequence[int] = ()  # The batch rows that are padding.
    scattered: bool = False  # Positions in any order.
    slot_dtype: torch.dtype = torch.int64
    gather: str | None = None

    @property
    def capacities(self) -> list[int]:
        return [ceil_div(self.context + max([1, *self.lengths]), block) for block in self.block_sizes]

    @property
    def slots(self) -> int:
        return max(sum(self.lengths), self.padded, 1)

    @property
    def room(self) -> list[int]:
        """The blocks that each group's table has for a request."""
        return [capacity + self.spare_blocks for capacity in self.capacities]

    def new_tables(self, device: torch.device, backend: str | None) -> BlockTables:
        groups = range(len(self.block_sizes))
        return BlockTables(
            self.block_sizes,
            max(len(self.lengths), 1),
            self.slots,
            self.room,
            device,
            self.kernel_block_sizes,
            *self.cp,
            slot_mapping_enabled=[group not in self.disabled for group in groups],
            dcp_sharded=[group not in self.replicated for group in groups],
            slot_dtype=self.slot_dtype,
            gather=self.gather,
            backend=backend,
        )

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random, rows = Random(torch.device("cpu"), seed), len(self.lengths)
        ids = [random.integers(0, 2**20, rows, capacity).tolist() for capacity in self.capacities]
        blocks = list(zip(*ids, strict=True))
        firsts = random.integers(0, self.context + 1, rows).tolist()
        runs = [torch.arange(first, first + length) for first, length in zip(firsts, self.lengths, strict=True)]
        positions = torch.cat([torch.arange(0), *runs])
        if self.scattered:
            positions = positions[random.permutation(len(positions))]
        requests = [-1 if row in self.dummies else request for row, request in enumerate(random.permutation(rows))]
        tables = filled(self.new_tables(device, backend), blocks)
        tables.slot_mappings.fill_(999)  # As an earlier step might have left it.
        return {
            "tables": tables,
            "blocks": blocks,
            "idx_mapping": torch.tensor(requests, dtype=torch.int32, device=device),
            "query_start_loc": torch.tensor(starts_of(self.lengths), dtype=torch.int32, device=device),
            "positions": positions.to(device),
        }

    def run(self, arguments: Arguments) -> Tensor:
        batch = (arguments["idx_mapping"], arguments["query_start_loc"], arguments["positions"])
        return arguments["tables"].compute_slot_mappings(*batch, self.slots)

    def expected(self, arguments: Arguments) -> Any:
        starts, positions, requests = (
            arguments[name].tolist() for name in ("query_start_loc", "positions", "idx_mapping")
        )
        rows = []
        for group, (block, kernel) in enumerate(
            zip(self.block_sizes, self.kernel_block_sizes or self.block_sizes, strict=True)
        ):
            ratio = block // kernel
            table = [[b * ratio + j for b in ids[group] for j in range(ratio)] for ids in arguments["blocks"]]
            cp = (1, 0, 1) if group in self.replicated else self.cp
            served = [] if group in self.disabled else requests
            largest = torch.iinfo(self.slot_dtype).max
            rows.append(oracle.slots(table, block, starts, positions, self.slots, served, kernel, cp, largest))
        return torch.tensor(rows, device=arguments["positions"].device)

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        require_close("slots", result, expected)

    def shortened(self, arguments: Arguments, tokens: int) -> tuple[Case, Arguments]:
        starts = [start for start in starts_of(self.lengths) if start < tokens]
        cut = first_sequences(arguments, tokens, "idx_mapping") | {"positions": arguments["positions"][:tokens]}
        lengths = [*self.lengths[: len(starts) - 1], tokens - starts[-1]]
        return replace(self, lengths=lengths, padded=0), cut


@dataclass(frozen=True)
class OneTableCase(SlotCase):
    """The first group alone, through `compute_slot_mapping`."""

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        arguments = super().arguments(device, backend, seed)
        table = torch.tensor([ids[0] for ids in arguments["blocks"]], dtype=torch.int32, device=device)
        return {**arguments, "table": table, "backend": backend}

    def run(self, arguments: Arguments) -> Tensor:
        batch = (arguments["table"], self.block_sizes[0], arguments["query_start_loc"], arguments["positions"])
        return compute_slot_mapping(*batch, idx_mapping=arguments["idx_mapping"], backend=arguments["backend"])

    def expected(self, arguments: Arguments) -> Any:
        return super().expected(arguments)[0]


def filled(tables: Any, blocks: Sequence[Sequence[Sequence[int]]]) -> Any:
    """Our tables or vLLM's, with each request's blocks applied."""
    for request, ids in enumerate(blocks):
        tables.append_block_ids(request, ids, True)
    tables.apply_staged_writes()
    return tables


@dataclass(frozen=True)
class StepCase(SlotCase):
    """A whole decode step: append, apply, gather and slots. Its host time is what counts."""

    spare_blocks: ClassVar[int] = 512  # Room for every step that a benchmark takes.

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        return {**super().arguments(device, backend, seed), "steps": count()}

    def run(self, arguments: Arguments) -> Tensor:
        tables, step = arguments["tables"], next(arguments["steps"])
        new_ids = tuple([step] for _ in self.block_sizes)
        # Each request fills a block once in block_size steps.
        for request in range(step % self.block_sizes[0], len(self.lengths), self.block_sizes[0]):
            tables.append_block_ids(request, new_ids, False)
        tables.apply_staged_writes()
        tables.gather_block_tables(arguments["idx_mapping"], len(self.lengths))
        return SlotCase.run(self, arguments)
