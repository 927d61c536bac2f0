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
from tilestep.integrations.common.policy import NoRoom
from tilestep.integrations.common.tally import Tally
from tilestep.linear.api import add_rms_norm, norm_linear
from tilestep.linear.fp8_inputs import fp8_inputs
from tilestep.linear.projection import Projection

CALLS, PROJECTIONS, FP8_CALLS = "norm_linear", "layer_projections", "fp8_inputs"
Results = tuple[list[Tensor], Tensor]
Inputs = Tensor | tuple[Tensor, Tensor]  # x, or x and its gate.
Fp8Matmul = Callable[[Tensor, Tensor], Tensor]  # An engine's own product of a linear layer with codes and their scales.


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
    the adapter sets `opaque` to a torch op that calls `run`. A site with no norm may have `swiglu` or `gating`, the
    engine's own function that comes before its projections. We then do that step too. `gating` takes x and a gate.

    In a batch that the engine multiplies, we quantise the inputs of each linear layer that has one of `fp8_matmuls`.
    """

    def __init__(
        self,
        norm: Norm | None,
        linears: Sequence[Linear],
        projects: Callable[[int], bool],
        tally: Tally,
        swiglu: Callable[[Tensor], Tensor] | None = None,
        gating: Callable[[Tensor, Tensor], Tensor] | None = None,
        **options: Any,
    ) -> None:
        self.norm, self.linears, self.is_served = norm, linears, True
        self.opaque: Any = None
        self.fp8_matmuls: Sequence[Fp8Matmul | None] = ()
        self.norms_any_batch = True  # Otherwise the norm of a batch that we would not project is the engine's.
        self._swiglu, self.gating = swiglu, gating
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

    def works(self, tokens: int) -> bool:
        """Whether any of a step of this size would be ours."""
        takes_norm = self.norm is not None and not self.norm.sums_ranks
        return self.is_served and bool(takes_norm or self.fp8_matmuls or (self.linears and self._projects(tokens)))

    def confirm(self) -> None:
        """Keep the projections only if we can read them as the engine has left them after loading."""
        if not self.is_served:
            return
        try:
            for linear in self.linears:
                linear.projection()._check("its ")
        except NoRoom as reason:
            self.hand_back(str(reason))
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

    def __call__(self, x: Any, residual: Tensor | None = None) -> Results:
        """Each projection's result or, if there are none, the norm's. Then the residual from here on."""
        if not self.is_served:
            return self._run_the_engines(x, residual, self.norm)
        return self.opaque(x, residual) if torch.compiler.is_compiling() else self.run(x, residual)

    def run(self, x: Inputs, residual: Tensor | None) -> Results:
        if not self._warm:
            self.warm_up(_rows_of(x), residual is not None)
        if self.norm is not None and residual is not None and self.norm.sums_ranks:
            normed, total = self.norm(_rows_of(x), residual)
            return self._run(normed, None, None)[0], total
        return self._run(x, residual, self.norm)

    def run_alone(self, x: Tensor, other: Tensor, ours: bool, **options: Any) -> Results:
        """Our side or the engine's, without a norm that would wait for other ranks. `options` go to our operators.

        `other` is the residual or the gate, if the site takes one.
        """
        norm, site = None if self.norm is None or self.norm.sums_ranks else self.norm, copy.copy(self)
        site._options = {**self._options, **options}
        run = site._run if ours else site._run_the_engines
        return run((x, other) if self.gating else x, None if norm is None else other, norm)

    def _run(self, x: Inputs, residual: Tensor | None, norm: Norm | None) -> Results:
        projects = self._projects(len(_rows_of(x)))
        takes_norm = norm is not None and (projects or self.norms_any_batch)
        if self.linears and projects:
            if results := self._tally.attempt(CALLS, lambda: self._norm_linear(x, residual, norm)):
                return results
        elif self.fp8_matmuls:
            if quantised := self._tally.attempt(FP8_CALLS, lambda: self._fp8_inputs(x, residual, norm)):
                codes, scales, floats, total = quantised
                pairs = zip(self.fp8_matmuls, self.linears, strict=True)
                return [matmul(codes, scales) if matmul else linear(floats) for matmul, linear in pairs], total
        elif takes_norm and (normed := self._tally.attempt(CALLS, lambda: self._norm(x, residual, norm))):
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
        given = (x, x) if self.gating else x, x if norm is not None and has_residual else None, norm
        with suppress(Unsupported), planning():
            if self.linears:
                self._norm_linear(*given)
            if self.fp8_matmuls:
                self._fp8_inputs(*given)
            if norm is not None:
                self._norm(*given)

    def _keywords(self, x: Inputs, residual: Tensor | None, norm: Norm | None) -> dict[str, Any]:
        if norm is not None:
            return {"x": x, "norm_weight": norm.weight, "residual": residual, "eps": norm.eps, **self._options}
        if isinstance(x, tuple):
            return {"x": x[0], "gate": x[1], **self._options}
        return {"x": x, "swiglu": self._swiglu is not None, **self._options}

    def _norm_linear(self, *given: Any) -> Results:
        return norm_linear(projections=[linear.projection() for linear in self.linears], **self._keywords(*given))

    def _fp8_inputs(self, *given: Any) -> Any:
        return fp8_inputs(keeps_floats=not all(self.fp8_matmuls), **self._keywords(*given))

    def _norm(self, *given: Any) -> tuple[Tensor, Tensor]:
        return add_rms_norm(**self._keywords(*given))

    def _run_the_engines(self, x: Any, residual: Tensor | None, norm: Norm | None) -> Results:
        normed, total = (x, _rows_of(x)) if norm is None else norm(x, residual)
        if self._swiglu is not None:
            normed = self._swiglu(normed)
        if self.gating is not None:
            normed = self.gating(*normed)
        return [linear(normed) for linear in self.linears] or [normed], total


def _rows_of(x: Inputs) -> Tensor:
    return x[0] if isinstance(x, tuple) else x
