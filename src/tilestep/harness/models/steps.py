"""The cases that make up one rank's prefill step and decode step, and their totals."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilestep._core.intmath import ceil_div
from tilestep.harness.cases import Case
from tilestep.harness.families.conv.tables import prefill, update
from tilestep.harness.families.delta import tables as delta
from tilestep.harness.families.delta.cases import HeadSizes
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.moe.tables import GPT_OSS, moe
from tilestep.harness.families.slots.tables import slots
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import ExpertSizes, read_experts
from tilestep.harness.models.mixers import ConvSizes, read_mixers

TOTALS = "step"  # The family of the results that `totals` makes.
_MOST_TOKENS = 2**18


@dataclass(frozen=True)
class StepCall:
    """One operator in one step."""

    step: str
    calls: int
    case: Case
    in_total: bool = True  # A conv is not, if the delta rule that includes it is timed too.


@dataclass(frozen=True)
class Share:
    """The part of a model that one rank runs."""

    source: str
    convs: ConvSizes | None
    attends: bool
    experts: ExpertSizes | None
    ep: int
    left_out: list[str]
    heads: HeadSizes | None = None

    @classmethod
    def of(cls, config: Config, tp: int = 1, ep: int = 1) -> "Share":
        """Divide a model. `tp` divides channels and heads, `ep` the experts, and the rest of `tp` each expert."""
        mixers, (experts, experts_left_out) = read_mixers(config), read_experts(config)
        if tp % ep and ep % tp:
            raise ValueError(f"--tp is {tp} and --ep is {ep}; expected one to be a multiple of the other")
        if convs := mixers.convs:
            convs = replace(convs, dim=_divided(convs.dim, tp, f"--tp is {tp}", "conv channels"))
        if experts:
            count = _divided(experts.experts, ep, f"--ep is {ep}", "experts")
            size = _divided(experts.intermediate, max(tp // ep, 1), f"--tp is {tp}", "rows of an expert")
            experts = replace(experts, experts=count, intermediate=size)
        elif ep > 1:
            raise ValueError(f"--ep is {ep}, but {config.source} has no experts that we serve")
        left_out = [what for what in (mixers.left_out, experts_left_out) if what]
        if (heads := mixers.heads) and heads[0] % tp:
            left_out.append(f"the delta rule, since its {heads[0]} key heads do not divide into {tp} parts")
            heads = None
        elif heads:
            heads = (heads[0] // tp, heads[1] // tp, *heads[2:])
        if not (convs or experts or mixers.attends):
            raise ValueError(f"{config.source} has nothing that we serve" + "".join(f"; not {w}" for w in left_out))
        return cls(config.source, convs, mixers.attends, experts, ep, left_out, heads)

    def describe(self) -> list[str]:
        lines = []
        if convs := self.convs:
            lines.append(f"conv: {convs.layers} layers of {convs.dim} channels, width {convs.width}")
        if self.heads:
            lines.append(
                f"delta: {delta.in_words(self.heads)} in each of those layers; the totals count it in place of the conv"
            )
        if sizes := self.experts:
            shape = f"{sizes.hidden} x {sizes.intermediate}, top-{sizes.top_k} of {sizes.experts * self.ep}"
            lines.append(f"moe: {sizes.layers} layers of {sizes.experts} experts, {shape}")
        return [*lines, *(f"left out: {what}" for what in self.left_out)]

    def check_room(self, device: torch.device) -> None:
        """Refuse a layer that the host's memory cannot hold. A GPU would say so, but a host kills the process."""
        if device.type != "cpu" or self.experts is None or not hasattr(os, "sysconf"):
            return
        # The layer in int8, and in bf16 for the baselines, with room to make it.
        needed = 4 * 3 * self.experts.experts * self.experts.hidden * self.experts.intermediate
        if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ValueError(
                f"timing one MoE layer needs about {needed / 1e9:.0f} GB, and this host has {memory / 1e9:.0f}; "
                "raise --ep or --tp"
            )

    def parts(self, requests: int, length: int, format: str | Mapping[str, int]) -> list[StepCall]:
        """List the calls of both steps. `format` is the experts' format, or the number of layers that have each."""
        if requests * length > _MOST_TOKENS:
            raise ValueError(f"--requests times --prompt-tokens is {requests * length}; expected up to {_MOST_TOKENS}")
        parts = []
        for name, each in (("prefill", length), ("decode", 1)):
            step = f"{name} {requests} x {each}"
            if convs := self.convs:
                conv = prefill(convs.dim, requests, each)
                case = conv if name == "prefill" else update(convs.dim, requests)
                parts.append(StepCall(step, convs.layers, replace(case, width=convs.width), self.heads is None))
            if self.attends:
                parts.append(StepCall(step, 1, slots(requests, each)))
            if self.experts:
                for key, layers in ({format: self.experts.layers} if isinstance(format, str) else format).items():
                    parts.append(StepCall(step, layers, self._moe(self.experts, requests * each, key)))
            if convs and (heads := self.heads):
                rule = delta.prefill(heads, requests, each) if name == "prefill" else delta.update(heads, requests)
                parts.append(StepCall(step, convs.layers, replace(rule, width=convs.width)))
        return parts

    def _moe(self, sizes: ExpertSizes, tokens: int, format: str) -> MoeCase:
        """The routes that reach this rank: each token that is sent here brings its share of them."""
        top_k = max(sizes.top_k // self.ep, 1)
        received = ceil_div(tokens * sizes.top_k, self.ep * top_k)
        case = moe(f"top-{top_k}", (sizes.hidden, sizes.intermediate, sizes.experts, top_k), received, format)
        kind: Any = GPT_OSS if sizes.activation == "swigluoai" else {"activation": sizes.activation}
        return replace(case, gated=sizes.gated, **kind)


def _divided(size: int, parts: int, given: str, what: str) -> int:
    if size % parts:
        raise ValueError(f"{given}, but the {size} {what} do not divide into {parts} parts")
    return size // parts


def totals(parts: Sequence[StepCall], results: Sequence[Result]) -> list[Result]:
    """For each step, every operator's time over all its calls, and then their sum. A wrong result has no total."""
    rows = []
    for step in dict.fromkeys(part.step for part in parts):
        own = [(part, result) for part, result in zip(parts, results, strict=True) if part.step == step]
        if all(OURS in result.times for _, result in own):
            for family in dict.fromkeys(result.family for _, result in own):
                terms = [(part.calls, result) for part, result in own if result.family == family]
                rows.append(_summed(f"{step}: {family} x {sum(calls for calls, _ in terms)}", terms))
            rows.append(_summed(f"{step}: total", [(part.calls, result) for part, result in own if part.in_total]))
    return rows


def _summed(label: str, terms: Sequence[tuple[int, Result]]) -> Result:
    """Add up each baseline that ran every term. A tuned one counts its plain time where there is nothing to tune."""
    total = Result(TOTALS, label)
    for name in dict.fromkeys(name for _, result in terms for name in result.times):
        times = [result.times.get(name, result.times.get(name.removesuffix(" tuned"))) for _, result in terms]
        if None not in times:
            total.times[name] = sum(calls * (time or 0) for (calls, _), time in zip(terms, times, strict=True))
    if all(result.limit for _, result in terms):
        total.limit = sum(calls * (result.limit or 0) for calls, result in terms)
    return total
