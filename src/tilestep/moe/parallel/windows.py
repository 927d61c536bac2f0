"""FUSED_MC2 exchanges tokens through windows. A window is the peer memory that one rank receives into."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilestep._comm.peer_memory import NoPeerMemory, map_peer_memory
from tilestep._comm.ranks import Ranks
from tilestep._core.checks import FLOATS
from tilestep._core.intmath import round_up
from tilestep._runtime.plans import ALIGNMENT
from tilestep.formats.inputs import InputFormat

# An arrival is one integer: the number of handshakes so far, and below it this many bits that describe the call.
TAG_BITS = 20
# The values of `Windows.missing`: a rank did not arrive, or arrived with another tag.
LATE, DIFFERENT = 1, 2


class Handshake(NamedTuple):
    """A call's two handshakes compare the ranks' tags, and each may wait for `timeout` seconds."""

    tag: int
    timeout: float


def call_tag(rows: int, dtype_code: int) -> int:
    """Return what the ranks must agree on, since each addresses the others' windows by it."""
    return (rows * len(FLOATS) + dtype_code) % (2**TAG_BITS - 3)  # The largest prime that fits.


class RankTimeout(RuntimeError):
    """A rank did not arrive. The group's windows cannot be used again."""


@dataclass(frozen=True)
class WindowShape:
    ranks: int
    capacity: int
    slots: int
    hidden: int
    format: InputFormat

    @property
    def regions(self) -> dict[str, tuple[torch.dtype, int]]:
        rows = self.ranks * self.capacity
        return {
            "state": (torch.int64, 2),  # This rank's own: the number of handshakes so far, and whether one failed.
            "arrivals": (torch.int64, self.ranks),  # Each rank's last arrival.
            "tokens": (self.format.dtype, rows * self.hidden),
            "scales": (torch.float32, rows * self.format.groups(self.hidden)),
            "experts": (torch.int32, rows * self.slots),
            "results": (torch.uint8, 4 * self.capacity * self.slots * self.hidden),  # Room for any dtype of x.
        }

    @property
    def offsets(self) -> list[int]:
        """Return where each region starts, and then the size of the window."""
        offsets = [0]
        for dtype, count in self.regions.values():
            offsets.append(offsets[-1] + round_up(count * dtype.itemsize, 128))
        return offsets


class Windows:
    """Every rank's window is mapped into this process. Layers of one shape on one group share them."""

    def __init__(self, ranks: Ranks, shape: WindowShape, device: torch.device) -> None:
        self.shape = shape
        buffers, self._handle = map_peer_memory(ranks, shape.offsets[-1], device)
        self.peers = [
            {
                name: buffer[offset : offset + count * dtype.itemsize].view(dtype)
                for (name, (dtype, count)), offset in zip(shape.regions.items(), shape.offsets, strict=False)
            }
            for buffer in buffers
        ]
        self.own = self.peers[ranks.rank]
        # All that the kernels know of the transport: how far each rank's window is from ours, in units of 16 bytes.
        distances = [(buffer.data_ptr() - buffers[ranks.rank].data_ptr()) // ALIGNMENT for buffer in buffers]
        self.shifts = torch.tensor(distances, dtype=torch.int64, device=device)
        # Marks the ranks that failed us. It is pinned, so a kernel can write it and the host read it with no sync.
        self.missing = torch.zeros(ranks.size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._missing = self.missing.numpy()
        self._in_use, self._last_stream = threading.Lock(), None

    @classmethod
    def of(cls, ranks: Ranks, shape: WindowShape, device: torch.device) -> "Windows":
        """The first call for each shape is collective. A failure is remembered too, since trying again would sync."""
        if (shape, device) not in ranks.windows:
            try:
                with torch.inference_mode(False):
                    ranks.windows[shape, device] = cls(ranks, shape, device)
            except NoPeerMemory as error:
                ranks.windows[shape, device] = str(error)
        if isinstance(found := ranks.windows[shape, device], str):
            raise NoPeerMemory(found)
        return found

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Calls must use the windows one after another, and in the same order on every rank.

        So a call on a new stream waits for the last one's stream. Two threads have no order, and the second is refused.
        """
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("another thread is in a fused call on this group; make its calls one at a time")
        try:
            if self.shifts.is_cuda:
                self._follow(torch.cuda.current_stream(self.shifts.device))
            yield
        finally:
            self._in_use.release()

    def _follow(self, stream: Any) -> None:
        last, self._last_stream = self._last_stream, stream
        if last is not None and last != stream:
            with torch.cuda.stream(last):
                was_captured = torch.cuda.is_current_stream_capturing()
            if was_captured == torch.cuda.is_current_stream_capturing():  # A graph cannot wait for what is outside it.
                stream.wait_stream(last)

    def check(self) -> None:
        if not self._missing.any():
            return
        late, different = (
            ", ".join(f"rank {rank}" for rank in (self._missing == why).nonzero()[0]) for why in (LATE, DIFFERENT)
        )
        if late:
            raise RankTimeout(f"{late} did not reach the fused exchange in time; this group cannot fuse again")
        raise ValueError(
            f"{different} called with another dtype of x, or another max_rank_tokens or global_bs; expected the same "
            "on every rank, idle ones included. This group cannot fuse again"
        )
