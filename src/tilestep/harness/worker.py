"""Running jobs in a child process that can be given up on."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_START_SECONDS = 300  # Importing torch from a cold disk is slow, and is no job's fault.


class JobFailed(Exception):
    """The job raised, killed its process, or ran out of time."""


class Worker:
    """Calls `function` in a child process. The child is kept while jobs succeed, and replaced after any failure."""

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._child: tuple[Any, Connection] | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def __call__(self, *arguments: object) -> Any:
        try:
            if self._child is None:
                self._start()
            return self._exchange(arguments, self._timeout)
        except JobFailed:
            self._stop()  # After a fault, a device's context cannot be trusted.
            raise

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._function, theirs), daemon=True)
        process.start()
        theirs.close()
        self._child = process, ours
        self._exchange(None, _START_SECONDS)

    def _exchange(self, message: object, timeout: float) -> Any:
        if self._child is None:
            raise JobFailed("the process has been stopped")
        pipe = self._child[1]
        try:
            pipe.send(message)
            if not pipe.poll(timeout):
                raise JobFailed(f"no answer within {timeout:g} s")
            failure, value = pipe.recv()
        except (EOFError, OSError) as error:
            raise JobFailed("the process died") from error
        if failure:
            raise JobFailed(failure)
        return value

    def _stop(self) -> None:
        if self._child is not None:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join(30)
            pipe.close()


def _serve(function: Callable[..., Any], pipe: Connection) -> None:
    while True:
        try:
            arguments = pipe.recv()
            pipe.send((None, None if arguments is None else function(*arguments)))
        except (EOFError, BrokenPipeError, KeyboardInterrupt):
            return
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", None))
