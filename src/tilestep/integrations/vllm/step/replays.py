"""The graphs of one model runner, which are captured when they are first needed and then checked against vLLM."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.graphs import Captured, Capturer
from tilestep.integrations.vllm import symbols

# A graph's first use repeats the step in which it was captured. Only its second shows whether it follows the batch.
_CHECKED_USES = 2


class Replays:
    def __init__(self, device: torch.device, checks: bool) -> None:
        self._capturer, self._checks = Capturer(device), checks
        self._graphs: dict[Hashable, Captured] = {}
        self._checks_left: dict[Hashable, int] = {}

    def run(self, key: Hashable, function: Callable[[], Any]) -> Any:
        """Do what `function` does on the card. `key` must hold every address and choice of its that may change."""
        if (graph := self._graphs.get(key)) is None:
            graph = self._graphs[key] = self._capturer.capture(function)
            self._checks_left[key] = _CHECKED_USES * self._checks
        graph.replay()
        return graph.result

    def insert(self, call: Callable[[], object]) -> None:
        """From within `function`, have each replay make this call at this place."""
        self._capturer.insert(call)

    def check(self, key: Hashable, ours: Callable[[], Iterable[Tensor]], again: Callable[[], Iterable[Tensor]]) -> None:
        """After a new graph has run, raise Unsupported unless vLLM's own code gives the same. It waits for the card."""
        if self._checks_left[key]:
            self._checks_left[key] -= 1
            replayed = [tensor.clone() for tensor in ours()]  # vLLM writes to the same buffers.
            if not all(torch.equal(got, want) for got, want in zip(replayed, again(), strict=True)):
                raise Unsupported("a graph's results differ from vLLM's own")


class HostBuffers:
    """The tensors that vLLM keeps in the host's memory for the card to read. Each takes turns among a few buffers."""

    def __init__(self, *owners: object) -> None:
        kind = symbols.HOST_BUFFER.get()
        self._each = [value for owner in filter(None, owners) for value in vars(owner).values() if type(value) is kind]

    def addresses(self) -> tuple[int, ...]:
        return tuple([buffer.gpu.data_ptr() for buffer in self._each])
