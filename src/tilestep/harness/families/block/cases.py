"""Cases for the router and for the whole MoE block."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Case, Random, for_oracle, require_close
from tilestep.harness.families.block import oracle
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.moe.block.api import moe_block
from tilestep.moe.router.api import route
from tilestep.moe.router.router import Router

_NEAR_TIE = 3e-5  # Rounding in fp32 may turn a smaller gap around.


@dataclass(frozen=True)
class Routing:
    """A random router's kind."""

    scoring: str = "softmax"
    renormalize: bool = True
    biased: bool = False
    corrected: bool = False
    groups: tuple[int, int] = (1, 1)  # How many there are, and how many are kept.
    scale: float = 1.0
    dtype: torch.dtype | None = None  # If it is not x's.

    def router(self, x: Tensor, experts: int, top_k: int) -> Router:
        random, dtype = Random(x.device, experts), self.dtype or x.dtype
        return Router(
            (random.normal(experts, x.shape[1]) * x.shape[1] ** -0.5).to(dtype),
            top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=random.normal(experts, dtype=dtype) / 2 if self.biased else None,
            correction_bias=random.normal(experts) / 50 if self.corrected else None,
            num_groups=self.groups[0],
            topk_groups=self.groups[1],
            scale=self.scale,
        )


def redraw_near_ties(arguments: Arguments, random: Random) -> None:
    """Replace the tokens whose experts depend on rounding, so that there is one right answer."""
    x, router = arguments["x"], for_oracle(arguments)["router"]
    doubtful = torch.arange(len(x), device=router.device)
    while len(doubtful := doubtful[oracle.route(x.to(router.device)[doubtful], router).margins < _NEAR_TIE]):
        x[doubtful] = random.normal(len(doubtful), x.shape[1], dtype=x.dtype)


@dataclass(frozen=True)
class RouteCase(Case):
    family: ClassVar[str] = "block"
    operator = staticmethod(route)
    definition = staticmethod(oracle.route)

    label: str
    tokens: int
    hidden: int
    experts: int
    top_k: int
    routing: Routing = field(default_factory=Routing)
    dtype: torch.dtype = torch.bfloat16
    ragged: bool = False  # Some tokens are masked, and some others hold a NaN.

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random = Random(device, seed)
        x = random.normal(self.tokens, self.hidden, dtype=self.dtype)
        arguments: Arguments = {"x": x, "router": self.routing.router(x, self.experts, self.top_k), "backend": backend}
        redraw_near_ties(arguments, random)
        if self.ragged:
            x[1::4, -1] = torch.nan
            arguments["active_mask"] = random.uniform(self.tokens) < 0.75
        return arguments

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        require_close("topk_ids", result[0], expected.ids)
        require_close("topk_weights", result[1], expected.weights, rtol=_NEAR_TIE)


@dataclass(frozen=True)
class BlockCase(MoeCase):
    """A call of `moe_block`. `shared_weighted` gates the shared expert. The router routes, so `skew` is unused."""

    family: ClassVar[str] = "block"
    operator = staticmethod(moe_block)
    definition = staticmethod(oracle.block)

    routing: Routing = field(default_factory=Routing)

    def batch(self, random: Random) -> Arguments:
        """Tokens that are alike get logits that are alike."""
        batch = super().batch(random)
        return batch | {"x": self._like_neighbours(random, self.hidden).to(self.dtype)} if self.run_of else batch

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        given, random = super().arguments(device, backend, seed), Random(device, seed + 1)
        arguments = {name: given[name] for name in given if name not in ("topk_ids", "topk_weights", "shared_weight")}
        arguments["router"] = self.routing.router(given["x"], self.experts * self.ranks, self.top_k)
        if self.shared_weighted:
            arguments["shared_gate"] = (random.normal(1, self.hidden) * self.hidden**-0.5).to(self.dtype)
        redraw_near_ties(arguments, random)
        return arguments
