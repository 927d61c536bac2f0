"""Cases for the fused MoE."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness import oracles
from tilestep.harness.cases.base import Arguments, Case, Mismatch, Random, for_oracle, require_close
from tilestep.moe.ops import fused_moe
from tilestep.moe.weights import ExpertWeights

_INT8_SPREAD = 73.6  # The standard deviation of uniform int8 values.


@lru_cache(maxsize=2)
def random_experts(
    experts: int, hidden: int, intermediate: int, dtype: torch.dtype, device: torch.device
) -> ExpertWeights:
    """Zero-mean weights that bring unit inputs to gates near 1, where exchanging gate and up shows. Do not modify."""
    random = Random(device, experts + hidden + intermediate)
    shapes = ((experts, 2 * intermediate, hidden), (experts, hidden, intermediate))
    if dtype != torch.int8:
        return ExpertWeights(*(random.normal(*shape, dtype=dtype).mul_(shape[2] ** -0.5) for shape in shapes))
    values = [random.integers(-127, 128, *shape, dtype=dtype) for shape in shapes]
    scales = [(random.uniform(*shape[:2]) + 0.5) / (_INT8_SPREAD * shape[2] ** 0.5) for shape in shapes]
    return ExpertWeights(*values, *scales)


def require_close_tokens(got: Tensor, want: Tensor, quantized: bool) -> None:
    """By each token's relative error.

    The typical token must be within the rounding of its dtype. With int8, fp32 and float64 now and then put one
    value of h on different sides of a rounding boundary, so any one token may be off by one more step in 127.
    """
    if got.shape != want.shape:
        raise Mismatch(f"out has shape {list(got.shape)}, and the oracle's has {list(want.shape)}")
    if not len(got):
        return
    errors = ((got.to(want.device).double() - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300)).nan_to_num(
        torch.inf, torch.inf
    )
    rounding = max(2 * torch.finfo(got.dtype).eps, 1e-5)
    if errors.max() > rounding + quantized / 127:
        raise Mismatch(f"token {errors.argmax().item()} differs from the oracle by {errors.max().item():.2%}")
    if len(got) > 4 and errors.median() > rounding:
        raise Mismatch(f"the median token differs from the oracle by {errors.median().item():.3%}")


@dataclass(frozen=True)
class MoeCase(Case):
    family: ClassVar[str] = "moe"

    label: str
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16
    quantized: bool = True
    skew: float = 0  # Expert e is picked in proportion to (e + 1) ** -skew.
    ranks: int = 1  # The ids cover this many times our experts, and `expert_map` finds ours.
    ragged: bool = False  # Some tokens are masked and some routes are padding. Both hold NaN.
    shared: int = 0  # The shared expert's intermediate size.
    swiglu_limit: float | None = None
    listed: bool = False  # A tensor per expert.
    index_dtype: torch.dtype = torch.int32

    def weights(self, device: torch.device) -> ExpertWeights:
        dtype = torch.int8 if self.quantized else self.dtype
        weights = random_experts(self.experts, self.hidden, self.intermediate, dtype, device)
        return copy_of(weights, listed=True) if self.listed else weights

    def batch(self, random: Random) -> Arguments:
        """x and its routes."""
        spread = self.experts * self.ranks
        popularity = torch.arange(1, spread + 1, device=random.device) ** -float(self.skew)
        # An exponential race draws distinct experts in proportion to their popularity.
        ids = (popularity / -random.uniform(self.tokens, spread).log()).topk(self.top_k).indices
        return {
            "x": random.normal(self.tokens, self.hidden, dtype=self.dtype),
            "topk_ids": ids.to(self.index_dtype),
            "topk_weights": (random.normal(self.tokens, self.top_k) / 2).softmax(1),
        }

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random = Random(device, seed)
        arguments = {**self.batch(random), "weights": self.weights(device), "backend": backend}
        if self.ranks > 1:
            places = torch.tensor(random.permutation(self.experts * self.ranks), dtype=self.index_dtype, device=device)
            arguments["expert_map"] = torch.where(places < self.experts, places, -1)
        if self.ragged:
            active, padding = random.uniform(self.tokens) < 0.75, random.uniform(self.tokens, self.top_k) < 0.25
            arguments["x"][~active] = torch.nan
            arguments["topk_ids"][padding] = -1
            arguments["topk_weights"][padding] = torch.nan
            arguments.update(active_mask=active, counts=torch.full((self.experts,), -7, device=device))
        if self.shared:
            arguments["shared"] = random_experts(1, self.hidden, self.shared, arguments["weights"].dtype, device)
        if self.swiglu_limit is not None:
            arguments["swiglu_limit"] = self.swiglu_limit
        return arguments

    def run(self, arguments: Arguments) -> Tensor:
        return fused_moe(**arguments)

    def expected(self, arguments: Arguments) -> Any:
        return oracles.moe(**for_oracle(arguments))

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        require_close_tokens(result, expected[0], self.quantized)
        if "counts" in arguments:
            require_close("counts", arguments["counts"], expected[1])


def in_words(tokens: int) -> str:
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def copy_of(weights: ExpertWeights, device: torch.device | None = None, listed: bool = False) -> ExpertWeights:
    """A copy of stacked weights, optionally as a tensor per expert."""

    def copy(bank: Any) -> Any:
        if bank is None:
            return None
        return [expert.to(device, copy=True) for expert in bank] if listed else bank.to(device, copy=True)

    return ExpertWeights(*map(copy, (weights.w13, weights.w2, weights.w13_scale, weights.w2_scale)))
