"""Cases for expert parallelism. Every rank builds the whole layer, and holds its share to `fused_moe` on all of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from tilestep._comm.ranks import Ranks
from tilestep.formats import format_with_key
from tilestep.harness.cases import Arguments, Mismatch, Random, poisoned_allocations, require_close
from tilestep.harness.families.moe.cases import MoeCase, require_close_tokens
from tilestep.moe.api import fused_moe
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import ExpertWeights


def share_of(weights: ExpertWeights, part: int, parts: int) -> ExpertWeights:
    count = weights.num_experts // parts
    return weights._map(lambda bank: bank[part * count : (part + 1) * count])


@dataclass(frozen=True)
class ParallelCase:
    family: ClassVar[str] = "moe"

    label: str
    layer: MoeCase  # Its `experts` is each rank's share.
    steps: Sequence[Sequence[int]]  # The ranks' token counts in each call. They repeat if there are more ranks.
    shared_ranks: int = 0
    remapped: bool = False  # Through a `log2phy` that differs by rank.
    capacity: int = 8

    def build(
        self, device: torch.device, backend: str | None, **options: Any
    ) -> tuple[MoeCase, Arguments, ExpertParallelMoE]:
        """The whole layer's case and its arguments, and this rank's part of it."""
        ranks = Ranks.of(None)
        holders = ranks.size - self.shared_ranks
        whole = replace(self.layer, experts=self.layer.experts * holders)
        arguments = whole.arguments(device, backend)
        part = ranks.rank - self.shared_ranks
        layer = ExpertParallelMoE(
            share_of(arguments["weights"], part, holders) if part >= 0 else None,
            num_experts=whole.experts,
            top_k=whole.top_k,
            max_decode_tokens=self.capacity,
            shared=arguments.get("shared"),
            shared_expert_ranks=self.shared_ranks,
            activation=whole.activation,
            swiglu_limit=whole.swiglu_limit,
            backend=backend,
            **options,
        )
        return whole, arguments, layer

    def verify(self, device: torch.device, backend: str | None, **options: Any) -> list[CommMethod]:
        """Check each step on all ranks, and return its method. A mismatch is raised at the end, to stay in step."""
        ranks = Ranks.of(None)
        whole, _, layer = self.build(device, backend, **options)
        methods, mismatches = [], []
        for number, sizes in enumerate(self.steps):
            tokens = [sizes[rank % len(sizes)] for rank in range(ranks.size)]
            batches = [
                self._batch(whole, count, device, backend, number * ranks.size + rank)
                for rank, count in enumerate(tokens)
            ]
            ours = batches[ranks.rank]
            with poisoned_allocations():
                out, counts = layer(
                    *(ours[name] for name in ("x", "topk_ids", "topk_weights")),
                    active_mask=ours.get("active_mask"),
                    log2phy=ours.get("expert_map"),
                    max_rank_tokens=max(tokens) if number % 2 else None,
                )
            methods.append(layer.last_choice.method)  # type: ignore[union-attr]
            try:
                if format_with_key(whole.format).batch_invariant and methods[-1] is not CommMethod.ALLGATHER:
                    require_close("out", out, fused_moe(**ours))
                require_close_tokens(out, whole.expected(ours)[0], *whole.formats)
                require_close("counts", counts, self._counts(whole, batches, ranks))
            except Mismatch as error:
                mismatches.append(f"step {number}: {error}")
        if mismatches:
            raise Mismatch(mismatches[0])
        return methods

    def _batch(self, whole: MoeCase, tokens: int, device: torch.device, backend: str | None, seed: int) -> Arguments:
        arguments = replace(whole, tokens=tokens).arguments(device, backend, seed)
        if self.remapped:
            arguments["expert_map"] = Random(device, seed).integers(0, whole.experts, whole.experts)
        return arguments

    def _counts(self, whole: MoeCase, batches: Sequence[Arguments], ranks: Ranks) -> torch.Tensor:
        device = batches[0]["x"].device
        if ranks.rank < self.shared_ranks:
            served = batches[ranks.rank :: self.shared_ranks]
            active = [int(batch["active_mask"].sum()) if whole.ragged else len(batch["x"]) for batch in served]
            return torch.tensor([sum(active)], device=device)
        total = torch.stack([whole.expected(batch)[1] for batch in batches]).sum(0)
        return total.view(-1, self.layer.experts)[ranks.rank - self.shared_ranks]


_LAYER = MoeCase("", 0, 64, 32, 3, 2)
_UNEQUAL = [[3, 1, 8, 2], [2, 5, 0, 1]]
PARALLEL = [
    ParallelCase("unequal batches", replace(_LAYER, ragged=True, swiglu_limit=1.5), _UNEQUAL),
    ParallelCase("idle ranks", _LAYER, [[3, 0], [0, 0], [0, 3], [3, 0], [0, 0]]),
    ParallelCase("replicated shared expert", replace(_LAYER, shared=16, ragged=True, dtype=torch.float16), _UNEQUAL),
    ParallelCase("shared expert on a rank of its own", replace(_LAYER, shared=48, ragged=True), _UNEQUAL, 1),
    ParallelCase(
        "log2phy, odd sizes", replace(_LAYER, hidden=75, intermediate=21, dtype=torch.float32), _UNEQUAL, remapped=True
    ),
    ParallelCase("bf16", replace(_LAYER, format="float", shared=16, ragged=True), _UNEQUAL),
    ParallelCase("FP8 blocks", replace(_LAYER, format="fp8_block 32 32", hidden=80, shared=40, ragged=True), _UNEQUAL),
    ParallelCase("FP8, not gated", replace(_LAYER, format="fp8", gated=False, activation="relu2"), _UNEQUAL[:1]),
    ParallelCase("MXFP4", replace(_LAYER, format="mxfp4", biased=True, activation="swigluoai"), _UNEQUAL[:1]),
]


def parallel_cases(ranks: int) -> list[tuple[ParallelCase, CommMethod]]:
    """Each case with each method that can serve it."""
    return [
        (case, method)
        for case in PARALLEL
        for method in CommMethod
        if case.shared_ranks < ranks
        and (format_with_key(case.layer.format).inputs or method is not CommMethod.FUSED_MC2)
    ]
