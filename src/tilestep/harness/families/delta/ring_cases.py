"""Cases for the gated delta rule with a ring. Their arguments have the ring's fields, so that each is a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.cases import Arguments, Random, require_close
from tilestep.harness.families.delta import ring_oracle
from tilestep.harness.families.delta.cases import DeltaCase, require_close_rows
from tilestep.recurrent.gated_delta.ring.api import (
    gated_delta_ring_accept,
    gated_delta_ring_flush,
    gated_delta_ring_update,
)
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing

RING_POOLS = ("updates", "keys", "log_decays")
_FOLD_ERROR = 1e-4  # A state is never rounded as the activations are, whatever their dtype.


def with_ring(function: Callable[..., Any], arguments: Arguments) -> Any:
    others = {name: value for name, value in arguments.items() if name not in StateRing._fields}
    return function(**others, ring=StateRing(*(arguments[name] for name in StateRing._fields)))


@dataclass(frozen=True)
class RingCase(DeltaCase):
    """A call of `gated_delta_ring_update`. The rows that hold no token are NaN, and some rings wrap around."""

    definition: ClassVar[Callable[..., Any]] = staticmethod(ring_oracle.update)
    runs_on_ascend = False

    held: Sequence[int] = ()  # The tokens in each sequence's ring.
    flushes: Sequence[int] | None = None  # If given, the ring has no cursors, and these sequences flush.
    accepted: Sequence[int] | None = None
    window: int = 16

    @property
    def folded(self) -> Sequence[int]:
        """The sequences whose states the step writes."""
        due = [i for i, count in enumerate(self.held) if count + self.lengths[i] > self.window]
        return due if self.flushes is None else self.flushes

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random, longest = Random(device, seed), max([1, *self.lengths])
        lines, arguments = self._common(random, backend, 1, longest - 1)
        del arguments["has_initial_state"]
        if set(self.lengths) <= {1} and not self.spare_tokens:
            del arguments["query_start_loc"]
        else:
            arguments["max_query_len"] = longest
        if self.accepted is not None:
            arguments["num_accepted_tokens"] = lines.new_tensor(self.accepted)
        if self.flushes is not None:
            flush = lines.new_tensor([i in self.flushes for i in range(len(lines))], dtype=torch.int8)
            arguments.update(write_positions=lines.new_tensor(self.held), flush=flush)
        ring = self._ring(random, lines[:, 0].tolist(), len(arguments["states"]), longest)
        return {**arguments, **ring._asdict(), "state_indices": lines[:, 0]}

    def timed_arguments(self, device: torch.device, backend: str | None = None) -> Arguments:
        """In an engine, the kernel before a step makes only its tokens."""
        return self.arguments(device, backend) | ({"settled": True} if type(self) is RingCase else {})

    def _ring(self, random: Random, lines: list[int], count: int, longest: int) -> StateRing:
        (k_heads, v_heads, key, value), tracked = self.heads, self.flushes is None
        rows = self.window + longest * tracked
        cursors = torch.zeros(count, 2, dtype=torch.int32)
        for number, (line, held) in enumerate(zip(lines, self.held, strict=True)):
            cursors[line] = torch.tensor([(7 * number + 11) % rows * tracked, held])
        cursors = cursors.to(random.device)
        ages = (torch.arange(rows, device=random.device) - cursors[:, :1]) % rows  # Each row's place among the tokens.
        log_decays = -random.uniform(count, v_heads, rows) / 8
        if tracked:
            log_decays = log_decays.cumsum(2).gather(2, ages[:, None].expand_as(log_decays))
        updates, keys = (
            random.normal(count, v_heads, rows, value),
            F.normalize(random.normal(count, k_heads, rows, key), dim=3),
        )
        unused = (ages >= cursors[:, 1:])[:, None]
        updates, keys = (
            pool.masked_fill_(unused[..., None], torch.nan).to(self.state_dtype) for pool in (updates, keys)
        )
        return StateRing(
            updates, keys, log_decays.masked_fill_(unused, torch.nan), cursors if tracked else None, self.window
        )

    def run(self, arguments: Arguments) -> Any:
        others = {name: value for name, value in arguments.items() if name != "num_accepted_tokens"}
        counts = {"num_accepted_elsewhere": arguments.get("num_accepted_tokens")}
        return with_ring(gated_delta_ring_update, {**others, **counts})

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        super().compare(arguments, result, expected)
        self._require_states(
            "the states with their rings", ring_oracle.true_states_after(arguments), expected.true_states
        )

    def _require_states(self, name: str, got: Tensor, want: Tensor) -> None:
        require_close_rows(name, got.flatten(1), want.flatten(1), max(_FOLD_ERROR, torch.finfo(self.state_dtype).eps))


@dataclass(frozen=True)
class RingAcceptCase(RingCase):
    """A call of `gated_delta_ring_accept` after a step of these `lengths`. Its result is the cursors."""

    definition = staticmethod(ring_oracle.accept)

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        step = super().arguments(device, backend, seed)
        return {name: value for name, value in step.items() if name not in ("qkvz", "ba", "states")}

    def run(self, arguments: Arguments) -> Tensor:
        with_ring(gated_delta_ring_accept, arguments)
        return arguments["cursors"]

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        for name, want in zip(("cursors", "conv_states"), expected, strict=True):
            require_close(name, arguments[name], want)


@dataclass(frozen=True)
class RingFlushCase(RingCase):
    """A call of `gated_delta_ring_flush`. Its result is the pool of states."""

    definition = staticmethod(ring_oracle.flush)

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        step = super().arguments(device, backend, seed)
        return {name: value for name, value in step.items() if name not in ("qkvz", "ba", "conv_states", "flush")}

    def run(self, arguments: Arguments) -> Tensor:
        with_ring(gated_delta_ring_flush, arguments)
        return arguments["states"]

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        self._require_states("states", result, expected[0])
        if expected[1] is not None:
            require_close("cursors", arguments["cursors"], expected[1])
