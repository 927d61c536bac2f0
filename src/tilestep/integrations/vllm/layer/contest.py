"""A decoder layer's norms and projections beside vLLM's own. Each site gets inputs of its own."""

from functools import cache, partial
from typing import Any

from torch import Tensor

from tilestep.integrations.common.contest import PLAIN_TOLERANCE, QUANTISED_TOLERANCE, Contest, Limit, Pair, Size
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS
from tilestep.integrations.common.self_check import noise
from tilestep.integrations.common.sites import PROJECTIONS
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.projections import MixerProjections
from tilestep.integrations.vllm.linears import has_static_inputs, kernel_names, release

LAYERS = "decoder_layers"


class DecoderContest(Contest):
    name = "the norms and projections"
    most_tokens = MAX_PROJECTED_TOKENS

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._sites = [site for site in layer._tilestep.sites if site.is_served]
        self._linears = [linear for site in self._sites for linear in site.linears]
        norms = [site.norm.weight for site in layer._tilestep.sites if site.norm is not None]
        self._like = norms[0] if norms else layer.attn_hyper_connection.hc_norm.weight
        shapes = [f"{each.out_features} x {each.in_features} in {each.key}" for each in self._linears]
        self.kind = ", ".join(
            [f"norms of {len(self._like)} in {str(self._like.dtype).removeprefix('torch.')}", *shapes]
        )
        self.tolerance = PLAIN_TOLERANCE if all(each.key == "float" for each in self._linears) else QUANTISED_TOLERANCE

    def pair(self, size: Size, seed: int) -> Pair:
        steps = []
        for site in self._sites:
            x, residual = noise(2, size.tokens, site.width, like=self._like, seed=seed)
            steps.append((site, x, residual))

        def run(ours: bool, **options: Any) -> list[Tensor]:
            """vLLM's norms work in place."""
            sides = (site.run_alone(x.clone(), residual.clone(), ours, **options) for site, x, residual in steps)
            return [result for results, total in sides for result in (*results, total)]

        is_static = any(has_static_inputs(linear.module) for linear in self._linears)
        plain = partial(run, True, backend="torch") if is_static else None
        return Pair(partial(run, True), partial(run, False), plain=plain)

    def hand_back(self, reason: str) -> None:
        if isinstance(self._layer._tilestep, MixerProjections):
            self._layer._tilestep.detach()
        else:
            self._layer.__class__ = type(self._layer).__base__
        self._layer._tilestep = None
        tally.take_back(LAYERS, reason)
        for linear in self._linears:
            release(linear.module)
            tally.take_back(PROJECTIONS, reason)

    def rival(self) -> str:
        return kernel_names(*(linear.module for linear in self._linears))

    def is_divisible(self) -> bool:
        """Inside our op, vLLM's norms would lose what torch.compile does for them."""
        return not getattr(self._layer, "_tilestep_is_compiled", False)

    def restrict(self, limit: Limit) -> None:
        decoder, serves = self._layer._tilestep, self._layer._tilestep.serves
        decoder.serves = cache(lambda tokens: serves(tokens) and limit(tokens, False) is None)
