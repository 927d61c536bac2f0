"""Capturing a piece of an engine's own Python in a CUDA graph, while the engine serves."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilestep._core.checks import Unsupported

_READS = (Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)


class Captured(NamedTuple):
    """Each `replay` writes the tensors of `result` again. They are good until any graph of the `Capturer` runs."""

    replay: Callable[[], object]
    result: Any


class Capturer:
    """Captures graphs that share their memory, and so must be replayed on one stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._pieces: list[Callable[[], object]] = []
        self._open: Any = None

    def capture(self, function: Callable[[], Any]) -> Captured:
        """Run `function` on the host, and nothing on the card. Raises Unsupported if a graph cannot stand for it.

        Unlike `torch.cuda.graph`, this neither waits for the card nor empties the allocator's cache.
        """
        pieces = self._pieces = []
        try:
            with torch.cuda.stream(self._stream), NoTransfers(), _no_collections():
                self._begin_graph()
                try:
                    result = function()
                finally:
                    self._end_graph()
        except RuntimeError as error:
            raise Unsupported(f"the capture failed ({str(error).partition(chr(10))[0]})") from error
        return Captured(lambda: [piece() for piece in pieces], result)

    def insert(self, call: Callable[[], object]) -> None:
        """While capturing, have each replay make this call here. It may launch another graph, which a graph cannot."""
        self._end_graph()
        self._pieces.append(call)
        self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # The engine's other threads go on waiting for earlier steps' results.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end_graph(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
            self._pieces.append(graph.replay)


@contextmanager
def _no_collections() -> Iterator[None]:
    """The garbage collector may destroy an older graph, and CUDA then refuses the one that is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class NoTransfers(TorchFunctionMode):
    """Refuses to move values between the host and the card. A graph would repeat the copy from freed memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "a function"), kwargs or {}
        if function in _READS and not args[0].is_cpu:
            raise Unsupported(f"{name} would wait for the card")
        result = function(*args, **kwargs)
        if len({tensor.is_cpu for tensor in _tensors_in((args, list(kwargs.values()), result))}) > 1:
            raise Unsupported(f"{name} takes tensors of both the host and the card")
        return result


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
