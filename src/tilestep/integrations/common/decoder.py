"""Serving a decoder layer: the residual adds, norms and projections around its mixer and its MLP."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from tilestep.integrations.common.layers import DecoderLayer
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS, Policy
from tilestep.integrations.common.sites import Linear, Norm, Site
from tilestep.integrations.common.tally import Tally


class Sublayer(NamedTuple):
    """Half of a decoder layer, which computes reduce(output(core(inputs(norm(x + residual))))).

    `core(module, step, *projected)` is given the engine's layer, what the engine passed to `Decoder.run`, and the
    result of each of `inputs`. If there are none, it is given the norm's result.
    """

    norm: Norm
    core: Callable[..., Any]
    inputs: Sequence[Linear] = ()
    output: Linear | None = None
    reduce: Callable[[Tensor], Tensor] | None = None  # The sum of `output`'s result over the ranks.
    swiglu: Callable[[Tensor], Tensor] | None = None  # The engine's SwiGLU, if that comes between `core` and `output`.
    gating: Callable[[Tensor, Tensor], Tensor] | None = None  # Likewise its gate. `core` then returns both arguments.


class DecoderSpec(NamedTuple):
    """A model family. Each function takes one of the engine's decoder layers, and may raise Unsupported."""

    gemma_norm: bool  # Its norms multiply by 1 + weight.
    mixer: Callable[[Any], Sublayer]
    mlp: Callable[[Any], Sublayer]


class Decoder:
    """Runs one layer. Building it raises Unsupported, with the layer unchanged, if that stays with the engine."""

    def __init__(self, module: Any, spec: DecoderSpec, layer: DecoderLayer, policy: Policy, tally: Tally) -> None:
        policy.require(layer)
        self.serves = lru_cache(lambda tokens: policy.refusal(layer, tokens) is None)
        projects = lru_cache(partial(policy.projects, layer))

        def site(norm: Norm | None, linears: Sequence[Linear], *before: Any) -> Site:
            return Site(norm, linears, projects, tally, *before, gemma=spec.gemma_norm, backend=policy.backend)

        self._halves = [
            (
                half,
                site(half.norm, half.inputs),
                None if half.output is None else site(None, [half.output], half.swiglu, half.gating),
            )
            for half in (spec.mixer(module), spec.mlp(module))
        ]
        self.sites = [each for _, *sites in self._halves for each in sites if each is not None]
        # An adapter may set this to a call for the whole second half. It returns None for a step that it leaves alone.
        self.mlp_with_norm: Callable[[Any, Tensor, Any], tuple[Tensor, Tensor] | None] | None = None
        self.quantises = False  # Whether some site has `fp8_matmuls`, so that a large step gains too.
        self._warm = False

    def gains(self, tokens: int) -> bool:
        """Whether `run` does more for this step than call the engine's own modules."""
        if tokens > MAX_PROJECTED_TOKENS:
            return self.quantises
        return self.serves(tokens) and any(site.works(tokens) for site in self.sites)

    def confirm(self) -> None:
        """Call this once the weights are loaded."""
        for site in self.sites:
            site.confirm()

    def warm_up(self, hidden: Tensor, residual: Tensor | None) -> None:
        """Compile every site at the first call, for an engine that does not send its profiling run through `run`."""
        if not self._warm:
            self._warm = True
            for site in self.sites:
                site.warm_up(hidden, has_residual=residual is not None or site is not self.sites[0])

    def run(self, module: Any, hidden: Tensor, residual: Tensor | None, step: Any) -> tuple[Tensor, Any]:
        """The MLP's result, and the residual that the next norm adds it to."""
        for index, (half, into, out_of) in enumerate(self._halves):
            if index and self.mlp_with_norm and (results := self.mlp_with_norm(module, hidden, residual)):
                return results
            projected, residual = into(hidden, residual)
            hidden = half.core(module, step, *projected)
            if out_of is not None:
                (hidden,), _ = out_of(hidden)
            if half.reduce is not None:
                hidden = half.reduce(hidden)
        return hidden, residual
