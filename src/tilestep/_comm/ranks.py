"""`Ranks` wraps a process group. With no group there is one rank, and every exchange is the identity."""

import pickle
import socket
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Each group has one `Ranks`, so that its layers can share things."""

    def __init__(self, group: Any) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self._side = _host_channel(group) if self.size > 1 and "gloo" not in dist.get_backend(group) else None
        self._backends = dist.get_backend_config(group).split(",") if self.size > 1 else []
        self.on_one_host = len(set(self.share(_host_identity()))) == 1
        self.windows: dict[object, Any] = {}
        self.dtype_watch: Any = None
        self.agreed: set[object] = set()  # Layouts that every rank is known to have.

    @staticmethod
    def of(group: Any, name: str = "group") -> "Ranks":
        """The first call for each group is collective."""
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            return _ALONE
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{name} must be a process group that this rank belongs to, got {group!r}")
        if group not in _known:
            _known[group] = Ranks(group)
        return _known[group]

    @property
    def group(self) -> Any:
        if self._group is None:
            return None
        if (group := self._group()) is None:
            raise RuntimeError("this layer's process group has been destroyed")
        return group

    def bypass_host(self, device: torch.device) -> bool:
        """Return whether there are collectives, and those on this device's tensors need no host, as with NCCL."""
        return self.size > 1 and f"{device.type}:gloo" not in self._backends

    def share(self, value: Any) -> list[Any]:
        """Return every rank's `value`, on the host."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        padded = bytearray(data.ljust(max(self.share_ints(len(data)))[0]))  # Unpickling stops at the end of the value.
        return [pickle.loads(part.numpy().data) for part in self._on_host(torch.frombuffer(padded, dtype=torch.uint8))]

    def share_ints(self, *values: int) -> list[list[int]]:
        """Return every rank's integers, in one collective."""
        return [part.tolist() for part in self._on_host(torch.tensor(values, device="cpu"))]

    def _on_host(self, ours: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        # It is held until the next call. If gloo's thread freed it, that would take the GIL and could hang an exit.
        self._last_work = (self._side or self.group).allgather([parts], [ours])
        self._last_work.wait()
        return parts

    def exchange(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Run an all-to-all on the first axis, in equal parts unless their lengths are given."""
        if self._group is None:
            return rows
        result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self.group)
        return result

    def gather(self, rows: Tensor) -> Tensor:
        result = rows.new_empty(self.size, *rows.shape)
        dist.all_gather(list(result), rows.contiguous(), self.group)
        return result.flatten(0, 1)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        if rows.is_cpu:  # Gloo has none in torch 2.7.
            return self.exchange(rows).unflatten(0, (self.size, -1)).sum(0)
        parts = list(rows.contiguous().chunk(self.size))
        result = torch.empty_like(parts[0])
        dist.reduce_scatter(result, parts, group=self.group)
        return result


def _host_channel(group: Any) -> Any:
    """Return a gloo group of the same ranks and timeout. The device's own collectives would drain its stream.

    `new_group` needs the whole world to take part, or else every member to have made equally many groups.
    """
    store = torch._C._distributed_c10d.PrefixStore("tilestep", dist.distributed_c10d._get_process_group_store(group))
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    timeout = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    return dist.ProcessGroupGloo(store, dist.get_rank(group), dist.get_world_size(group), timeout)


def _host_identity() -> tuple[object, ...]:
    """Containers can share a host name, or a kernel, without sharing memory."""
    boot, memory = Path("/proc/sys/kernel/random/boot_id"), Path("/dev/shm")
    return socket.gethostname(), boot.exists() and boot.read_text(), memory.exists() and memory.stat().st_dev


_known: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()
_ALONE = Ranks(None)
