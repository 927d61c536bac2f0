"""Running our code beside the engine's own, on a layer's real weights, before we take any layer of that kind."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One step, run both ways. A result's last axis is a token's values, or a head's."""

    step: str  # Such as "a decode step of 4 tokens".
    ours: Callable[[], Tensor]
    theirs: Callable[[], Tensor]
    # All that either side writes besides its result. Both start from the same values, which are put back afterwards.
    states: Sequence[Tensor] = ()


class SelfCheck:
    """One process's verdicts, by kind of layer. It keeps no tensor."""

    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine, self._logger = engine, logger
        self._refusals: dict[Hashable, str | None] = {}

    def require(self, name: str, kind: Hashable, trials: Callable[[], Iterable[Trial]], tolerance: float) -> None:
        """Raise Unsupported unless layers of this `name` and `kind` agree with the engine's.

        Only the first layer of a kind runs its `trials`, which should include a decode step and a prefill. Call this
        while the engine can still take the layer, so before any repack, and never while a graph is being captured.
        Each row of a result or a state may differ by `tolerance` of its L2 norm. For integers, that share may differ.
        """
        if (name, kind) not in self._refusals:
            self._refusals[name, kind] = self._judge(name, trials, tolerance)
        if refusal := self._refusals[name, kind]:
            raise Unsupported(refusal)

    def _judge(self, name: str, trials: Callable[[], Iterable[Trial]], tolerance: float) -> str | None:
        try:
            with torch.no_grad():
                errors = {trial.step: _error_of(trial) for trial in trials()}
        except Exception as error:  # On a card that we have never seen, a compiler or a library may fail in any way.
            refusal = f"the self-check could not finish ({type(error).__name__}: {error})"
            self._logger.warning("tilestep leaves %s to %s: %s", name, self._engine, refusal, exc_info=True)
            return refusal
        figures = ", ".join(f"{error:.2%} in {step}" for step, error in errors.items())
        figures = f"differs from {self._engine} by {figures}, where {tolerance:.0%} is allowed"
        if errors and all(error <= tolerance for error in errors.values()):
            self._logger.info("tilestep's self-check passed for %s: it %s", name, figures)
            return None
        refusal = f"the self-check failed: tilestep {figures}"
        self._logger.warning("tilestep leaves %s to %s: %s", name, self._engine, refusal)
        return refusal


@contextmanager
def preserved(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Put these tensors' values back at the end, even after an error."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)


def noise(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    """Normal values in the dtype and on the device of `like`. The engine's own random stream does not move."""
    random = torch.Generator(like.device if like.is_cuda else "cpu").manual_seed(sum(shape) + seed * 2**20)
    return torch.randn(shape, generator=random, device=random.device).to(like)


def _error_of(trial: Trial) -> float:
    theirs, ours = _outcome(trial.theirs, trial.states), _outcome(trial.ours, trial.states)
    if not theirs[0].any():
        raise ValueError(f"the engine's result is all zeros in {trial.step}, so agreeing with it would prove nothing")
    # Unlike Python's, torch's maximum keeps a NaN.
    return torch.stack([_difference(got, want) for got, want in zip(ours, theirs, strict=True)]).max().item()


def _outcome(run: Callable[[], Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the host, since the other side may reuse a buffer, and not every device has float64."""
    with preserved(states):
        return [tensor.to("cpu", copy=True) for tensor in (run(), *states)]


def _difference(got: Tensor, want: Tensor) -> Tensor:
    """The relative error of the worst row, or for integers the share that differ. A NaN on either side gives NaN."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise ValueError(f"ours is {got.dtype} {list(got.shape)}, and the engine's {want.dtype} {list(want.shape)}")
    if not want.is_floating_point():
        return (got != want).double().mean()
    distance, size = (got.double() - want.double()).norm(dim=-1), want.double().norm(dim=-1)
    return (distance / size).masked_fill(distance == 0, 0).max()


class Verdicts:
    """Proves one layer of each kind, if the self-check is on, and gives the others its verdict."""

    def __init__(self, checks: bool) -> None:
        self._checks = checks
        self._refusals: dict[Hashable, str | None] = {}

    def require(self, kind: Hashable, objection: Callable[[], str | None]) -> None:
        """Raise Unsupported if `objection` gave a reason for the first layer of this kind."""
        if self._checks and kind not in self._refusals:
            self._refusals[kind] = objection()
        if refusal := self._refusals.get(kind):
            raise Unsupported(refusal)
