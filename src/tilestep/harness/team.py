"""Running one function on several ranks: processes of our own on this host, or those of a `torchrun`."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_START_SECONDS = 300


class RankFailed(ValueError):
    """A rank raised, died or did not answer."""


def join_group(rank: int, size: int, device_type: str, timeout: float, init_method: str | None = None) -> None:
    """Join the default group, and take this rank's device. Ranks that outnumber the GPUs share them."""
    backend = "gloo"
    if device_type == "cuda":
        gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % gpus)
        if here > gpus:  # NCCL refuses two ranks on one card.
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        else:
            backend = "nccl"
    elif device_type == "npu":
        torch.get_device_module("npu").set_device(int(os.environ.get("LOCAL_RANK", rank)))
        backend = "hccl"
    dist.init_process_group(backend, init_method, datetime.timedelta(seconds=timeout), size, rank)


class Team:
    """`size` child processes in one group, over loopback. No wait on them is unbounded."""

    def __init__(self, size: int, device_type: str = "cpu", timeout: float = 120) -> None:
        self._timeout, self._folder = timeout, tempfile.TemporaryDirectory()
        self._members: list[tuple[Any, Connection]] = []
        context, store = multiprocessing.get_context("spawn"), Path(self._folder.name, "store").as_uri()
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, size, device_type, timeout, store), daemon=True
            )
            process.start()
            theirs.close()
            self._members.append((process, ours))
        self._raise_first(self._collect(_START_SECONDS))

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *exception: object) -> None:
        for process, pipe in self._members:
            process.kill()
            process.join(30)
            pipe.close()
        self._folder.cleanup()

    def attempt(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Each rank's result, or its RankFailed."""
        for _, pipe in self._members:
            pipe.send((function, arguments))
        return self._collect(2 * self._timeout)

    def run(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Each rank's result. If one fails, the team is ended, since its ranks are out of step."""
        return self._raise_first(self.attempt(function, *arguments))

    def _raise_first(self, results: list[Any]) -> list[Any]:
        if failures := [str(result) for result in results if isinstance(result, RankFailed)]:
            self.__exit__()
            raise RankFailed("\n".join(failures))
        return results

    def _collect(self, seconds: float) -> list[Any]:
        deadline, results = time.monotonic() + seconds, []
        for rank, (_, pipe) in enumerate(self._members):
            try:
                failure, value = pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else ("no answer", None)
            except (EOFError, OSError):
                failure, value = "the process died", None
            results.append(RankFailed(f"rank {rank}: {failure}") if failure else value)
        return results


def _serve(pipe: Connection, rank: int, size: int, device_type: str, timeout: float, store: str) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    function: Callable[..., Any] = join_group
    arguments: tuple[Any, ...] = (rank, size, device_type, timeout, store)
    try:
        while True:
            try:
                reply: tuple[str | None, Any] = (None, function(*arguments))
            except Exception as error:
                reply = (f"{type(error).__name__}: {error}", None)
            pipe.send(reply)
            function, arguments = pipe.recv()
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        return
