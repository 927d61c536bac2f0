"""A site is a place in a decoder layer where a norm, some projections, or both are one call of our operator."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import planning
from tilestep.integrations.common.tally import Tally
from tilestep.linear.api import add_rms_norm, norm_linear
from tilestep.linear.projection import Projection

CALLS, PROJECTIONS = "norm_linear", "layer_projections"
Results = tuple[list[Tensor], Tensor]


class Norm(Protocol):
    """An engine's RMS norm, with the residual add before it."""

    eps: float

    @property
    def weight(self) -> Tensor: ...

    @property
    def sums_ranks(self) -> bool:
        """Whether it also sums its input over the ranks when it is given a residual."""

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The engine's own norm of x + residual, and that sum."""


class Linear(Protocol):
    """One rank's share of an engine's linear layer."""

    in_features: int
    out_features: int
    obstacle: str | None  # Why we will not be able to read its weights, if that is known before they are loaded.

    def projection(self) -> Projection:
        """Its weights as they lie now, since offloading and reloading replace them. This may raise Unsupported."""

    def __call__(self, x: Tensor) -> Tensor:
        """The engine's own product, with no sum over the ranks."""


class Site:
    """Runs a norm and projections, and calls the engine's own for what we do not serve.

    `projects(tokens)` says whether our projections serve a batch. In a compiled model that cannot choose a branch, so
    the adapter sets `opaque` to a torch op that calls `run`. A site with no norm may have `swiglu`, the engine's own
    function that comes before its projections. We then do that step too.
    """

    def __init__(
        self,
        norm: Norm | None,
        linears: Sequence[Linear],
        projects: Callable[[int], bool],
        tally: Tally,
        swiglu: Callable[[Tensor], Tensor] | None = None,
        **options: Any,
    ) -> None:
        self.norm, self.linears, self.is_served = norm, linears, True
        self.opaque: Any = None
        self._swiglu = swiglu
        self._projects, self._tally, self._warm = projects, tally, False
        self._options = {**options, "static_weights": True}
        if reason := next(filter(None, (linear.obstacle for linear in linears)), None):
            self.hand_back(reason)

    @property
    def width(self) -> int:
        """The columns of its input."""
        if self.norm is not None:
            return len(self.norm.weight)
        return self.linears[0].in_features * (1 if self._swiglu is None else 2)

    def restrict(self, projects: Callable[[int], bool]) -> None:
        """Leave the batches that `projects` refuses to the engine's projections too."""
        before = self._projects
        self._projects = cache(lambda tokens: before(tokens) and projects(tokens))

    def confirm(self) -> None:
        """Keep the projections only if we can read them as the engine has left them after loading."""
        if not self.is_served:
            return
        try:
            for linear in self.linears:
                linear.projection()._check("its ")
        except Unsupported as reason:
            logging.getLogger(__name__).debug("a projection cannot be read, since %s", reason)
            self.hand_back(f"{self._tally.engine} has its own layout of a projection")
        else:
            for _ in self.linears:
                self._tally.serve(PROJECTIONS)

    def hand_back(self, reason: str) -> None:
        self.is_served = False
        for _ in self.linears:
            self._tally.hand_back(PROJECTIONS, reason, logging.INFO)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Results:
        """Each projection's result or, if there are none, the norm's. Then the residual from here on."""
        if not self.is_served:
            return self._run_the_engines(x, residual, self.norm)
        return self.opaque(x, residual) if torch.compiler.is_compiling() else self.run(x, residual)

    def run(self, x: Tensor, residual: Tensor | None) -> Results:
        if not self._warm:
            self.warm_up(x, residual is not None)
        if self.norm is not None and residual is not None and self.norm.sums_ranks:
            normed, total = self.norm(x, residual)
            return self._run(normed, None, None)[0], total
        return self._run(x, residual, self.norm)

    def run_alone(self, x: Tensor, residual: Tensor, ours: bool, **options: Any) -> Results:
        """Our side or the engine's, without a norm that would wait for other ranks. `options` go to our operators."""
        norm, site = None if self.norm is None or self.norm.sums_ranks else self.norm, copy.copy(self)
        site._options = {**self._options, **options}
        return (site._run if ours else site._run_the_engines)(x, None if norm is None else residual, norm)

    def _run(self, x: Tensor, residual: Tensor | None, norm: Norm | None) -> Results:
        if self.linears and self._projects(len(x)):
            if results := self._tally.attempt(CALLS, lambda: self._norm_linear(x, residual, norm)):
                return results
        elif norm is not None and (normed := self._tally.attempt(CALLS, lambda: self._norm(x, residual, norm))):
            return self._run_the_engines(normed[0], None, None)[0], normed[1]
        return self._run_the_engines(x, residual, norm)

    def warm_up(self, like: Tensor, has_residual: bool) -> None:
        """Compile for activations of `like`'s dtype and device. A call that would be refused says so when it comes."""
        self._warm = True
        if not self.is_served:
            return
        norm = self.norm
        x = like.new_empty(1, self.width)
        if norm is not None and has_residual and norm.sums_ranks:
            norm = None
        residual = x if norm is not None and has_residual else None
        with suppress(Unsupported), planning():
            if self.linears:
                self._norm_linear(x, residual, norm)
            if norm is not None:
                self._norm(x, residual, norm)

    def _norm_linear(self, x: Tensor, residual: Tensor | None, norm: Norm | None) -> Results:
        projections = [linear.projection() for linear in self.linears]
        if norm is None:
            return norm_linear(x, projections, swiglu=self._swiglu is not None, **self._options)
        return norm_linear(x, projections, norm_weight=norm.weight, residual=residual, eps=norm.eps, **self._options)

    def _norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, norm_weight=norm.weight, residual=residual, eps=norm.eps, **self._options)

    def _run_the_engines(self, x: Tensor, residual: Tensor | None, norm: Norm | None) -> Results:
        normed, total = (x, x) if norm is None else norm(x, residual)
        if self._swiglu is not None:
            normed = self._swiglu(normed)
        return [linear(normed) for linear in self.linears] or [normed], total
