"""Every rank of a group can write peer memory. It is torch's symmetric memory on GPUs, and shared memory on a CPU."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilestep._comm.ranks import Ranks


class NoPeerMemory(RuntimeError):
    """The ranks cannot map each other's memory. Every rank raises it, or none does."""


def map_peer_memory(ranks: Ranks, size: int, device: torch.device) -> tuple[list[Tensor], Any]:
    """Return `size` zeroed bytes of each rank, and a handle that keeps them mapped. Every rank must make the call."""
    if ranks.size == 1:
        return [torch.zeros(size, dtype=torch.uint8, device=device)], None
    return _share_on_host(ranks, size) if device.type == "cpu" else _share_on_gpus(ranks, size, device)


def _agree(ranks: Ranks, step: Any) -> tuple[Any, list[Any]]:
    """Run a step that may fail on some ranks, so that all go on or all raise. It returns what to keep and to share."""
    try:
        (kept, shared), failure = step(), None
    except (OSError, RuntimeError, ImportError) as error:
        kept, shared, failure = None, None, f"rank {ranks.rank}: {error}"
    outcomes = ranks.share((shared, failure))
    for _, failure in outcomes:
        if failure:
            raise NoPeerMemory(f"the windows could not be set up on {failure}")
    return kept, [shared for shared, _ in outcomes]


def _share_on_host(ranks: Ranks, size: int) -> tuple[list[Tensor], None]:
    with tempfile.TemporaryDirectory(
        prefix="tilestep-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None
    ) as folder:

        def create() -> tuple[None, str]:
            path = Path(folder, "window")
            with path.open("wb") as file:
                # Reserved now: writing to a mapping that the file system cannot back would kill the process.
                getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
            return None, str(path)

        _, paths = _agree(ranks, create)
        buffers, _ = _agree(ranks, lambda: ([torch.from_file(p, True, size, dtype=torch.uint8) for p in paths], None))
    return buffers, None  # The mappings outlive the files, so a crash leaves nothing behind.


def _share_on_gpus(ranks: Ranks, size: int, device: torch.device) -> tuple[list[Tensor], Any]:
    def create() -> tuple[Any, None]:
        import torch.distributed._symmetric_memory as symmetric

        buffer = symmetric.empty(size, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize(device)  # The zeros must be there before any peer can write.
        return (symmetric, buffer), None

    (symmetric, buffer), _ = _agree(ranks, create)
    handle, _ = _agree(ranks, lambda: (symmetric.rendezvous(buffer, ranks.group), None))
    return [handle.get_buffer(rank, (size,), torch.uint8) for rank in range(ranks.size)], (handle, buffer)
