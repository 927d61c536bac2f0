"""Running jobs in child processes: one that can be given up on, or several as the ranks of a process group."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_START_SECONDS = 300  # Importing torch from a cold disk is slow, and is no job's fault.


class JobFailed(ValueError):
    """A job raised, killed its process, or ran out of time."""


class _Child:
    """A process that runs the functions that it is sent, one after another."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def send(self, function: Callable[..., Any], *arguments: object) -> None:
        with suppress(OSError):  # If it has died, `receive` says so.
            self._pipe.send((function, arguments))

    def receive(self, seconds: float) -> Any:
        try:
            if not self._pipe.poll(max(seconds, 0)):
                raise JobFailed(f"no answer within {max(seconds, 0):.3g} s")
            failure, value = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise JobFailed("the process died") from error
        if failure:
            raise JobFailed(failure)
        return value

    def stop(self) -> None:
        self._process.kill()
        self._process.join(30)
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function, arguments = pipe.recv()
            try:
                reply: tuple[str | None, Any] = (None, function(*arguments))
            except Exception as error:
                reply = (f"{type(error).__name__}: {error}", None)
            pipe.send(reply)


class Worker(AbstractContextManager["Worker"]):
    """Calls `function` in a child process. The child is kept while jobs succeed, and replaced after any failure."""

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._child: _Child | None = None

    def __exit__(self, *exception: object) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None

    def __call__(self, *arguments: object) -> Any:
        try:
            if self._child is None:
                self._child = _Child()
                self._child.send(callable, self._function)  # Unpickling the function imports its module.
                self._child.receive(_START_SECONDS)
            self._child.send(self._function, *arguments)
            return self._child.receive(self._timeout)
        except JobFailed:
            self.__exit__()  # After a fault, a device's context cannot be trusted.
            raise


class Team(AbstractContextManager["Team"]):
    """`size` child processes in one group, over loopback. No wait on them is unbounded."""

    def __init__(self, size: int, device_type: str = "cpu", timeout: float = 120) -> None:
        self._timeout, self._folder = timeout, tempfile.TemporaryDirectory()
        self._members, store = [_Child() for _ in range(size)], Path(self._folder.name, "store").as_uri()
        for rank, member in enumerate(self._members):
            member.send(_join_on_loopback, rank, size, device_type, timeout, store)
        self._raise_first(self._collect(_START_SECONDS))

    def __exit__(self, *exception: object) -> None:
        for member in self._members:
            member.stop()
        self._folder.cleanup()

    def attempt(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Each rank's result, or its JobFailed."""
        for member in self._members:
            member.send(function, *arguments)
        return self._collect(2 * self._timeout)

    def run(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Each rank's result. If one fails, the team is ended, since its ranks are out of step."""
        return self._raise_first(self.attempt(function, *arguments))

    def _raise_first(self, results: list[Any]) -> list[Any]:
        if failures := [str(result) for result in results if isinstance(result, JobFailed)]:
            self.__exit__()
            raise JobFailed("\n".join(failures))
        return results

    def _collect(self, seconds: float) -> list[Any]:
        deadline, results = time.monotonic() + seconds, []
        for rank, member in enumerate(self._members):
            try:
                results.append(member.receive(deadline - time.monotonic()))
            except JobFailed as error:
                results.append(JobFailed(f"rank {rank}: {error}"))
        return results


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


def leave_group() -> None:
    """End the default group. Every rank calls it.

    torch 2.7 joins gloo's threads with the GIL held, and hangs if one of them still has tensors to free. A barrier
    keeps the collectives before it alive, so while we hold the barrier they have none.
    """
    if dist.get_backend() == "gloo":
        barrier = dist.barrier(async_op=True)
        barrier.wait()
    dist.destroy_process_group()


def _join_on_loopback(rank: int, size: int, device_type: str, timeout: float, store: str) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    join_group(rank, size, device_type, timeout, store)
