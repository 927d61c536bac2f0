"""Which tokens belong to which sequence, and which line of a state pool each sequence uses."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLAGS,
    INDICES,
    INT32_MAX,
    MAX_COUNT,
    Shape,
    Unsupported,
    check_int,
    check_optional,
    check_start_values,
    check_tensor,
    refuse_repeats,
    refuse_values,
)
from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import pointer, stride_of

_ANY_LINE = 2**63 - 1
SEARCH_WIDTH = 32  # One step of `find_segment` probes a warp's worth of segments, so it needs no barrier.


class LiveSequence(NamedTuple):
    """A sequence that is not padding and has tokens."""

    number: int
    start: int
    length: int
    line: int
    has_initial: bool
    accepted: int | None


def check_starts(query_start_loc: Tensor, device: torch.device) -> None:
    """Check `query_start_loc`. Call this before building a `StateBatch`, whose number of sequences follows from it."""
    check_tensor("query_start_loc", query_start_loc, INDICES, ("sequences + 1",), device=device)
    check_int("the length of query_start_loc", query_start_loc.shape[0], 1, MAX_COUNT)


class StateBatch(NamedTuple):
    """The index arguments of a recurrent operator. `kernel_batch.py` reads them on the device."""

    num_seqs: int
    num_tokens: int
    num_lines: int | None  # None if there is no pool.
    state_indices: Tensor | None
    null_block_id: int | None
    indices_name: str = "state_indices"  # What the operator calls `state_indices`.
    query_start_loc: Tensor | None = None  # None if every sequence has `max_query_len` tokens.
    has_initial_state: Tensor | None = None
    pad_slot_id: int | None = None
    max_query_len: int | None = None  # None in a prefill.
    num_accepted_tokens: Tensor | None = None

    @property
    def is_update(self) -> bool:
        """Whether this is an update, whose sequences have a state by default and may have a line for each draft."""
        return self.max_query_len is not None

    @property
    def num_columns(self) -> int:
        """The number of lines that `state_indices` gives each sequence. Speculation needs one for each token."""
        return 1 if self.state_indices is None or self.state_indices.dim() == 1 else self.state_indices.shape[1]

    @property
    def num_segments(self) -> int:
        """The number of sequences, plus two in a packed batch for the padding before and after them."""
        return self.num_seqs + 2 * (self.query_start_loc is not None)

    def num_chunks(self, block_t: int) -> int:
        """The number of chunks of `block_t` tokens that is enough for any lengths. `find_segment` explains why."""
        return self.num_tokens // block_t + self.num_segments

    def check(self, device: torch.device) -> None:
        count, indices = self.num_seqs, self.state_indices
        shapes: list[Shape] = [(count,), (count, "columns")] if self.is_update else [(count,)]
        check_optional(self.indices_name, indices, INDICES, *shapes, device=device)
        if indices is not None and indices.dim() == 2 and indices.shape[1] == 0:
            raise Unsupported(f"{self.indices_name} has shape {list(indices.shape)}; expected at least one column")
        check_optional("has_initial_state", self.has_initial_state, FLAGS, (count,), device=device)
        check_optional("num_accepted_tokens", self.num_accepted_tokens, INDICES, (count,), device=device)
        for name, marker in (("pad_slot_id", self.pad_slot_id), ("null_block_id", self.null_block_id)):
            if marker is not None:
                check_int(name, marker, -INT32_MAX - 1)

    def check_values(self, device: torch.device) -> None:
        """Raise for a wrong start, or a line that is repeated or outside the pool. This check reads the device."""
        lines, name = self._lines(device), self.indices_name
        used = self.is_real(lines)
        if self.query_start_loc is not None:
            check_start_values(self.query_start_loc, self.num_tokens)
            lengths = self.query_start_loc.diff()
            if self.max_query_len is not None:
                expected = f"at most max_query_len = {self.max_query_len}"
                refuse_values("query_start_loc.diff()", lengths, lengths > self.max_query_len, expected)
        if self.num_lines is None:
            return
        refuse_values(name, lines, used & (lines >= self.num_lines), f"a line below {self.num_lines}, or padding")
        if self.query_start_loc is not None:
            used &= lengths > 0
        refuse_repeats(name, lines, used, "a line that no other sequence uses")

    def live_sequences(self) -> list[LiveSequence]:
        """List the sequences that have tokens and a line, for the "torch" back end. This reads the device."""
        count, longest, indices = self.num_seqs, self.max_query_len, self.state_indices

        def listed(vector: Tensor | None, default: Any) -> Any:
            return default if vector is None else vector.tolist()

        starts = listed(self.query_start_loc, [number * (longest or 0) for number in range(count + 1)])
        lines = listed(indices if indices is None or indices.dim() == 1 else indices[:, 0], range(count))
        flags = listed(self.has_initial_state, [self.is_update] * count)
        accepted = listed(self.num_accepted_tokens, [None] * count)
        return [
            LiveSequence(number, start, end - start, lines[number], bool(flags[number]), accepted[number])
            for number, (start, end) in enumerate(pairwise(starts))
            if 0 <= start < end <= self.num_tokens
            and (longest is None or end - start <= longest)
            and self.is_line(lines[number])
        ]

    def is_line(self, line: int) -> bool:
        """Return whether `line` lies within the pool and is no padding marker."""
        in_pool = line >= 0 and (self.num_lines is None or line < self.num_lines)
        return in_pool and line != self.pad_slot_id and line != self.null_block_id

    def kernel_args(self) -> dict[str, Any]:
        """Return the batch as kernel arguments, under the names that the steps in `kernel_batch.py` use."""
        indices = self.state_indices
        vectors = {
            "starts": self.query_start_loc,
            "state_indices": indices,
            "has_initial": self.has_initial_state,
            "accepted": self.num_accepted_tokens,
        }
        return {
            **{f"{name}_ptr": pointer(vector) for name, vector in vectors.items()},
            **{f"{name}_stride": stride_of(vector) for name, vector in vectors.items()},
            "indices_column_stride": stride_of(indices, 1) if indices is not None and indices.dim() == 2 else 0,
            "num_columns": self.num_columns,
            # The smallest step that covers every segment, so that the search's first load caches what its second needs.
            "search_step": ceil_div(self.num_seqs + 2, SEARCH_WIDTH),
            "num_seqs": self.num_seqs,
            "num_tokens": self.num_tokens,
            "num_lines": _ANY_LINE if self.num_lines is None else self.num_lines,
            "max_query_len": self.max_query_len,
            "pad_slot_id": _marker(self.pad_slot_id),
            "null_block_id": _marker(self.null_block_id),
        }

    def _lines(self, device: torch.device) -> Tensor:
        """Each sequence's state line, as int64."""
        if (indices := self.state_indices) is None:
            return torch.arange(self.num_seqs, device=device)
        return (indices[:, 0] if indices.dim() == 2 else indices).long()

    def is_real(self, lines: Tensor) -> Tensor:
        """Which of these lines mark no padding."""
        return (lines >= 0) & (lines != _marker(self.pad_slot_id)) & (lines != _marker(self.null_block_id))


def _marker(line: int | None) -> int:
    """A line that marks padding, as an int. Negative lines are padding anyway, so -1 stands for none."""
    return -1 if line is None else int(line)
