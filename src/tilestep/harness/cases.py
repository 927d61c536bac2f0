"""What every case can do: make its inputs, run the public function, and hold the result to the oracle."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

Arguments = dict[str, Any]
_NOT_FOR_ORACLE = ("backend", "static_weights", "settled", "out", "counts")


class Mismatch(AssertionError):
    """A result differs from the oracle's."""


class Case(ABC):
    family: ClassVar[str]
    operator: ClassVar[Callable[..., Any]]  # The public function. A case that is no plain call overrides `run`.
    definition: ClassVar[Callable[..., Any]]  # Its oracle. One that takes other arguments needs its own `expected`.
    takes_static_weights: ClassVar[bool] = False
    per_token: ClassVar[Sequence[str]] = ("x",)  # The arguments that have a row for each token.
    label: str
    tokens: int

    @abstractmethod
    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        """Fresh random keyword arguments for `run`."""

    def timed_arguments(self, device: torch.device, backend: str | None = None) -> Arguments:
        """`arguments` as an engine passes them, which says that its weights are static."""
        arguments = self.arguments(device, backend)
        return {**arguments, "static_weights": True} if self.takes_static_weights else arguments

    def run(self, arguments: Arguments) -> Any:
        """Call the public function."""
        return self.operator(**arguments)

    def expected(self, arguments: Arguments) -> Any:
        """Return the oracle's answer. Call this before `run`, which may change its arguments."""
        return self.definition(**for_oracle(arguments))

    @abstractmethod
    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        """Raise Mismatch unless the result, and whatever was changed in place, is right."""

    @property
    def runs_on_ascend(self) -> bool:
        """Whether the "ascend" back end serves the case. If it does not, it must refuse it."""
        return True

    def shortened(self, arguments: Arguments, tokens: int) -> tuple["Case", Arguments]:
        """Cut the batch to its first `tokens`. Only a case that a family lists as `changing` needs this."""
        return self, arguments | {name: arguments[name][:tokens] for name in self.per_token if name in arguments}

    def verify(self, device: torch.device, backend: str | None = None, seed: int = 0) -> None:
        arguments = self.arguments(device, backend, seed)
        expected = self.expected(arguments)
        with poisoned_allocations():
            result = self.run(arguments)
        self.compare(arguments, result, expected)


class PackedCase(Case):
    """A case whose tokens belong to sequences of these `lengths`."""

    lengths: Sequence[int]

    @property
    def tokens(self) -> int:  # type: ignore[override]
        return sum(self.lengths)


class poisoned_allocations(TorchFunctionMode):
    """Fills new tensors with rubbish, so that what a kernel leaves unwritten cannot be right by luck."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, Tensor.new_empty):
            # Scratch is bytes, and 0xFF bytes read as NaN.
            result.fill_(torch.nan if result.is_floating_point() else 0xFF if result.dtype == torch.uint8 else 99)
        return result


def for_oracle(arguments: Arguments) -> Arguments:
    return {name: _with_float64(value) for name, value in arguments.items() if name not in _NOT_FOR_ORACLE}


def _with_float64(value: Any) -> Any:
    """The value on a device that has float64, which an NPU does not."""
    movable = isinstance(value, Tensor | ExpertWeights | Router | GatedDeltaWeights)
    return value.to("cpu") if movable and value.device.type not in ("cpu", "cuda") else value


class Random:
    """Seeded tensors on one device."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=dtype, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype, device=self.device)

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self.generator, device=self.device).tolist()


def starts_of(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def first_sequences(arguments: Arguments, tokens: int, *per_sequence: str) -> Arguments:
    """The arguments, with `query_start_loc` and those named cut to the sequences among the first `tokens`."""
    starts = arguments["query_start_loc"]
    count = int((starts < tokens).sum())
    cut = {name: arguments[name][:count] for name in per_sequence}
    return {**arguments, **cut, "query_start_loc": starts[: count + 1].clamp(max=tokens)}


def ragged_lengths(count: int, total: int) -> list[int]:
    cuts = sorted(random.Random(0).sample(range(1, total), count - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]


def require_close(name: str, got: Tensor, want: Tensor, rtol: float = 0, atol: float = 0) -> None:
    """Compare element by element, with NaN equal to NaN. With no tolerance the values must be equal."""
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)}, and the oracle's has {list(want.shape)}")
    got = got.to(want.device)
    right = (
        torch.isclose(got.to(want.dtype), want, rtol, atol, equal_nan=True) if want.is_floating_point() else got == want
    )
    if not right.all():
        where = (~right).nonzero()
        first = tuple(where[0].tolist())
        raise Mismatch(
            f"{name}{list(first)} is {got[first].item()}, and the oracle says {want[first].item()} "
            f"({len(where)} of {right.numel()} elements differ)"
        )
