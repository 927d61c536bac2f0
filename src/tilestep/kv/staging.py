"""Block ids on their way from the host to the tables."""

import ctypes
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilestep._core.checks import INT32_MAX, refuse_values
from tilestep._core.intmath import next_pow2

# Marks a table entry past a request's blocks. It is negative, so its slot is padding, and it gathers as 0.
UNSET = -(2**31)


class StagedWrites:
    """Staged appends, as the int32 message that applies them.

    The message is a header per append, then all the ids. A header holds the request (-1 if the append was
    cancelled), whether to unset the rest of the row, where its ids start, and then each group's first column and each
    group's end, in allocation blocks. No two records write one entry, so they may be applied in any order.
    """

    def __init__(self, requests: int, capacities: Sequence[int], ratios: Sequence[int]) -> None:
        self._capacities = list(capacities)
        self._split = [(group, ratio) for group, ratio in enumerate(ratios) if ratio > 1]
        self._empty = [0] * len(capacities)
        self.lengths = [self._empty] * requests  # Rows are replaced, never changed.
        self.header_size = 3 + 2 * len(capacities)
        self.clear()

    def clear(self) -> None:
        self.headers: list[int] = []
        self._ids = array("i")
        self._pending: dict[int, list[int]] = {}

    @property
    def count(self) -> int:
        return len(self.headers) // self.header_size

    def check_applied(self, name: str, requests: Tensor) -> None:
        """Refuse requests whose newest blocks have not reached the tables. This check reads the device."""
        staged = torch.tensor(list(self._pending), dtype=requests.dtype, device=requests.device)
        expected = "a request with no staged blocks; call apply_staged_writes first"
        refuse_values(name, requests, torch.isin(requests, staged), expected)

    def message(self) -> "array[int]":
        return array("i", self.headers) + self._ids

    def append(self, request: int, new_ids: Sequence[Sequence[int]], overwrite: bool) -> None:
        """Stage one append, or raise and change nothing. An engine calls this per request, so it is kept lean."""
        starts = self._empty if overwrite else self.lengths[request]
        ids: list[int] = []
        ends = []
        try:
            for start, capacity, group_ids in zip(starts, self._capacities, new_ids, strict=True):
                ids.extend(group_ids)
                end = start + len(group_ids)
                if end > capacity:
                    raise ValueError
                ends.append(end)
            for group, ratio in self._split:
                if len(new_ids[group]) and not _splits(new_ids[group], ratio):
                    raise ValueError
            source = len(self._ids)
            self._ids.fromlist(ids)  # All or nothing.
        except (TypeError, ValueError, OverflowError):
            self._refuse(request, starts, new_ids)
        headers = self.headers
        clears = 1 if overwrite else 0
        earlier = self._pending.get(request)
        if earlier is None:
            self._pending[request] = [len(headers)]
        else:
            clears = self._supersede(earlier, overwrite)
        headers += (request, clears, source, *starts, *ends)
        self.lengths[request] = ends

    def _supersede(self, earlier: list[int], overwrite: bool) -> int:
        """Cancel or trim a request's earlier records, which would race with its next one.

        Returns whether that next record must unset the rest of the row.
        """
        last = earlier[-1]
        clears = 1 if overwrite else self.headers[last + 1]
        self.headers[last + 1] = 0
        while overwrite and earlier:
            self.headers[earlier.pop()] = -1
        earlier.append(len(self.headers))
        return clears

    def _refuse(self, request: int, starts: Sequence[int], new_ids: Any) -> NoReturn:
        expected = f"one list of int32 block ids for each of the {len(starts)} groups"
        try:
            len(new_ids), [len(ids) for ids in new_ids]
        except TypeError:
            raise TypeError(f"new_block_ids is {new_ids!r:.60}; expected {expected}") from None
        if len(new_ids) != len(starts):
            raise ValueError(f"new_block_ids has {len(new_ids)} lists; expected {expected}") from None
        ratios = dict(self._split)
        for group, (start, capacity, ids) in enumerate(zip(starts, self._capacities, new_ids, strict=True)):
            if start + len(ids) > capacity:
                raise ValueError(
                    f"new_block_ids would give request {request} {start + len(ids)} blocks in group {group}; "
                    f"max_num_blocks_per_group allows {capacity}"
                ) from None
            for block in ids:
                if hasattr(block, "__index__") and not _splits([block], ratios.get(group, 1)):
                    raise ValueError(
                        f"new_block_ids[{group}] holds {block}; expected an id whose kernel blocks fit int32"
                    ) from None
        raise TypeError(f"new_block_ids holds a value that is not an int; expected {expected}") from None


def _splits(ids: Sequence[int], ratio: int) -> bool:
    """Whether every kernel block of these allocation blocks has an int32 id."""
    return int(min(ids)) * ratio >= UNSET and (int(max(ids)) + 1) * ratio - 1 <= INT32_MAX


class PinnedBufferPool:
    """Pinned buffers that a GPU reads directly. One is reused only after the launch that read it has finished."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_flight: deque[tuple[Tensor, torch.Event]] = deque()

    def fill(self, message: "array[int]") -> Tensor:
        """A buffer that holds `message`. Call `sent` after launching its reader."""
        address, count = message.buffer_info()
        if self._in_flight and self._in_flight[0][1].query():
            buffer, event = self._in_flight.popleft()
            if buffer.shape[0] < count:
                buffer = self._allocate(count)
        else:
            buffer, event = self._allocate(count), torch.Event(self._device)
        ctypes.memmove(buffer.data_ptr(), address, count * message.itemsize)
        self._in_flight.append((buffer, event))
        return buffer

    def sent(self) -> None:
        self._in_flight[-1][1].record(torch.accelerator.current_stream(self._device))

    def _allocate(self, count: int) -> Tensor:
        return torch.empty(next_pow2(max(count, 4096)), dtype=torch.int32, device="cpu", pin_memory=True)

    def __del__(self) -> None:
        # Torch's allocator does not know that a kernel reads these buffers, and would hand them out again.
        for _, event in self._in_flight:
            event.synchronize()
