"""Cases for the fused MoE."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.formats import format_with_key
from tilestep.harness.cases import Arguments, Case, Mismatch, Random, require_close
from tilestep.harness.families.moe import oracle
from tilestep.moe.api import fused_moe
from tilestep.moe.matvec.tiles import MAX_TOKENS
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.operator import dispatch_gmm_combine_decode
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import PROJECTIONS, ExpertWeights

BATCH = ("x", "topk_ids", "topk_weights")
_INT8_SPREAD = 73.6  # The standard deviation of uniform int8 values.


@lru_cache(maxsize=2)
def random_experts(
    experts: int,
    hidden: int,
    intermediate: int,
    format: str,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    gated: bool = True,
    interleaved: bool = False,
    biased: bool = False,
) -> ExpertWeights:
    """Zero-mean weights that bring unit inputs to gates near 1, where exchanging gate and up shows. Do not modify.

    `format` is a format's name or its key.
    """
    random = Random(device, experts + hidden + intermediate)
    shapes = ((experts, (2 if gated else 1) * intermediate, hidden), (experts, hidden, intermediate))
    if format == "int8":  # Drawn directly, so that the codes use their whole range and the scales differ.
        banks = [random.integers(-127, 128, *shape, dtype=torch.int8) for shape in shapes]
        banks += [(random.uniform(*shape[:2]) + 0.5) / (_INT8_SPREAD * shape[2] ** 0.5) for shape in shapes]
    else:
        banks = [random.normal(*shape, dtype=dtype).mul_(shape[2] ** -0.5) for shape in shapes]
    biases: Any = {
        f"{name}_bias": random.normal(*shape[:2], dtype=dtype) / 2
        for name, shape in zip(PROJECTIONS, shapes, strict=True)
        if biased
    }
    weights = ExpertWeights(*banks, **biases, gated=gated, interleaved=interleaved)
    if format in ("int8", "float"):
        return weights
    for bank in banks:  # Rows and columns get sizes of their own, so that a kernel which reads the wrong scale shows.
        rows, columns = (sizes_in_runs(random, experts, count) for count in bank.shape[1:])
        bank.mul_(rows[:, :, None]).mul_(columns[:, None])
    return weights._converted(format_with_key(format))


def sizes_in_runs(random: Random, experts: int, count: int) -> Tensor:
    """Factors from 0.4 to 1.7, which change every 16 places and, by more, every 128."""
    fine, coarse = (random.uniform(experts, count // run + 1).repeat_interleave(run, 1)[:, :count] for run in (16, 128))
    return (fine + coarse * 1.1 - 1.3).exp2()


def require_close_tokens(got: Tensor, want: Tensor, *formats: str) -> None:
    """Compare by each token's relative error.

    Each token, and the median one, may be off by the rounding of its dtype and by what the formats allow.
    """
    if got.shape != want.shape:
        raise Mismatch(f"out has shape {list(got.shape)}, and the oracle's has {list(want.shape)}")
    if not len(got):
        return
    errors = ((got.to(want.device).double() - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300)).nan_to_num(
        torch.inf, torch.inf
    )
    rounding = max(2 * torch.finfo(got.dtype).eps, 1e-5)
    if errors.max() > rounding + max(format_with_key(format).tolerance for format in formats):
        raise Mismatch(f"token {errors.argmax().item()} differs from the oracle by {errors.max().item():.2%}")
    if len(got) > 4 and errors.median() > rounding + max(format_with_key(f).median_tolerance for f in formats):
        raise Mismatch(f"the median token differs from the oracle by {errors.median().item():.3%}")


@dataclass(frozen=True)
class MoeCase(Case):
    family: ClassVar[str] = "moe"
    operator: ClassVar[Callable[..., Any]] = staticmethod(fused_moe)
    definition: ClassVar[Callable[..., Any]] = staticmethod(oracle.moe)
    takes_static_weights: ClassVar[bool] = True
    per_token = BATCH

    label: str
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16
    format: str = "int8"  # A name, or a key such as "int4 32 1".
    gated: bool = True
    interleaved: bool = False
    biased: bool = False
    skew: float = 0  # Expert e is picked in proportion to (e + 1) ** -skew.
    run_of: int = 0  # If not 0, each run of this many tokens is one sequence's, and routes as a trained model's does.
    ranks: int = 1  # The ids cover this many times our experts, and `expert_map` finds ours.
    ragged: bool = False  # Some tokens are masked and some routes are padding. Both hold NaN.
    shared: int = 0  # The shared expert's intermediate size.
    shared_format: str | None = None  # If it is not the routed experts'.
    shared_weighted: bool = False
    swiglu_limit: float | None = None
    activation: str = "silu"
    listed: bool = False  # A tensor per expert.
    index_dtype: torch.dtype = torch.int32

    @property
    def runs_on_ascend(self) -> bool:
        return all(format_with_key(format).runs_on_ascend for format in self.formats)

    @property
    def formats(self) -> tuple[str, str]:
        return self.format, self.shared_format or self.format

    def weights(self, device: torch.device) -> ExpertWeights:
        weights = self._experts(self.experts, self.intermediate, self.format, device)
        return copy_of(weights, listed=True) if self.listed else weights

    def _experts(self, count: int, intermediate: int, format: str, device: torch.device) -> ExpertWeights:
        flags = (self.gated, self.interleaved, self.biased)
        return random_experts(count, self.hidden, intermediate, format, device, self.dtype, *flags)

    def batch(self, random: Random) -> Arguments:
        """x and its routes."""
        spread = self.experts * self.ranks
        popularity = torch.arange(1, spread + 1, device=random.device) ** -float(self.skew)
        # An exponential race draws distinct experts in proportion to their popularity.
        ids = (popularity / -random.uniform(self.tokens, spread).log()).topk(self.top_k).indices
        if self.run_of:
            ids = self._like_neighbours(random, spread).topk(self.top_k).indices
        return {
            "x": random.normal(self.tokens, self.hidden, dtype=self.dtype),
            "topk_ids": ids.to(self.index_dtype),
            "topk_weights": (random.normal(self.tokens, self.top_k) / 2).softmax(1),
        }

    def _like_neighbours(self, random: Random, width: int) -> Tensor:
        """Draw a row for each token, with 30% of its variance in common with all tokens and 40% with its run."""
        runs = random.normal(self.tokens // self.run_of, width).repeat_interleave(self.run_of, 0)
        return 0.3**0.5 * random.normal(width) + 0.4**0.5 * runs + 0.3**0.5 * random.normal(self.tokens, width)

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
            arguments["shared"] = self._experts(1, self.shared, self.formats[1], device)
        if self.shared_weighted:
            arguments["shared_weight"] = arguments["x"][:, 0].sigmoid()
        if self.swiglu_limit is not None:
            arguments["swiglu_limit"] = self.swiglu_limit
        if self.activation != "silu":
            arguments["activation"] = self.activation
        return arguments

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        try:
            require_close_tokens(result, expected[0], *self.formats)
        except Mismatch:
            formats = [format_with_key(key) for key in self.formats]
            if len(result) > MAX_TOKENS or not (all(f.has_matvec for f in formats) and any(f.inputs for f in formats)):
                raise
            # The kernels for a few tokens quantise no inputs, and are held to the bound of float weights.
            require_close_tokens(result, self.expected({**arguments, "quantize_inputs": False})[0], "float")
        if "counts" in arguments:
            require_close("counts", arguments["counts"], expected[1])


@dataclass(frozen=True)
class OneRankCase(MoeCase):
    """A case that runs through an `ExpertParallelMoE` of one rank or, with no `method`, vLLM Ascend's operator."""

    method: CommMethod | None = None

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        return self._with_layer(super().arguments(device, backend, seed), static_weights=False)

    def timed_arguments(self, device: torch.device, backend: str | None = None) -> Arguments:
        return self._with_layer(super().arguments(device, backend), static_weights=True)

    def _with_layer(self, arguments: Arguments, static_weights: bool) -> Arguments:
        sizes: Any = {"num_experts": self.experts, "top_k": self.top_k, "max_decode_tokens": self.tokens}
        options: Any = {"method": self.method, "static_weights": static_weights, "backend": arguments["backend"]}
        return {**arguments, "layer": self.method and ExpertParallelMoE(arguments["weights"], **sizes, **options)}

    def run(self, arguments: Arguments) -> Tensor:
        (x, ids, topk_weights), weights = (arguments[name] for name in BATCH), arguments["weights"]
        if arguments["layer"]:
            return arguments["layer"](x, ids, topk_weights)[0]
        banks = (weights.w13.mT, weights.w13_scale, weights.w2.mT, weights.w2_scale)
        return dispatch_gmm_combine_decode(x, ids, *banks, topk_weights, backend=arguments["backend"])[0]

    def expected(self, arguments: Arguments) -> Any:
        return super().expected({name: value for name, value in arguments.items() if name != "layer"})


def in_words(tokens: int) -> str:
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def copy_of(weights: ExpertWeights, device: torch.device | None = None, listed: bool = False) -> ExpertWeights:
    """A copy of stacked weights, optionally as a tensor per expert."""
    if listed:
        return weights._map(lambda bank: [expert.to(device, copy=True) for expert in bank])
    return weights._map(lambda bank: bank.to(device, copy=True))
