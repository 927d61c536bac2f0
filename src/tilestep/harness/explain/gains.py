"""The gain that we measured in a server for the nearest case. `tools/performance_tables.py` writes gains.json."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import has_experts, read_experts
from tilestep.harness.models.mixers import layer_count
from tilestep.integrations.common.policy import Card

GAINS = Path(__file__).with_name("gains.json")


class LoadGain(msgspec.Struct):
    name: str
    requests: int
    tokens_a_second: float | None  # The speed-up by the wall clock.
    step: float | None  # That by the card's time for the median step.


class Gain(msgspec.Struct):
    """One stored run of a server, on one card and with random weights."""

    preset: str
    format: str
    layers: int
    drafts: int
    card: str
    engine: str
    release: str
    has_replay_ssm: bool
    is_over_best_stock: bool  # If not, stock was never tried with ReplaySSM.
    loads: list[LoadGain]
    ranks: int = 1  # The card had one rank's share of a model that so many split.
    differences: list[str] = []  # From the case that was asked about.


@dataclass(frozen=True, kw_only=True)
class Case:
    """What was asked about, and what we would serve of it."""

    engine: str
    config: Config
    card: Card
    counts: Mapping[str, Any]
    served_formats: Counter[str]  # Of the experts, or of a dense model's MLPs.
    ranks: int
    speculates: bool
    has_replay_ssm: bool
    has_graphs: bool = True
    has_4_bit_projections: bool = False


def nearest_gain(case: Case) -> Gain | None:
    """Return the closest run of the same engine, family, format and kind of decoding, if we would serve its parts."""
    entries = ("gdn_layers", "decoder_layers", *["moe_layers"] * has_experts(case.config))
    counts = map(case.counts.get, entries)
    if not (case.served_formats and all(count and count["served"] > count["declined"] for count in counts)):
        return None
    ((usual_format, _),) = case.served_formats.most_common(1)
    format, alike = "all_" * case.has_4_bit_projections + ("bf16" if usual_format == "float" else usual_format), []
    for gain in msgspec.json.decode(GAINS.read_bytes(), type=list[Gain]):
        measured = Config.find(gain.preset)
        is_related = measured.family.removesuffix("_text") == case.config.family.removesuffix("_text")
        if is_related and (gain.engine, gain.format, bool(gain.drafts)) == (case.engine, format, case.speculates):
            alike.append(msgspec.structs.replace(gain, differences=_differences(case, measured, gain)))
    return min(alike, key=lambda gain: len(gain.differences), default=None)


def _differences(case: Case, measured: Config, gain: Gain) -> list[str]:
    holds = {
        "other sizes": _sizes(measured) != _sizes(case.config),
        "another depth": layer_count(case.config) != gain.layers,
        f"layers that stay with {case.engine}": any(count["declined"] for count in case.counts.values()),
        "another card": not (case.card.target and gain.card.split()[1] in case.card.target.name.split()),
        "several ranks" if gain.ranks == 1 else "another number of ranks": case.ranks != gain.ranks,
        "no CUDA graphs": not case.has_graphs,
        "ReplaySSM" if case.has_replay_ssm else "no ReplaySSM": case.has_replay_ssm != gain.has_replay_ssm,
    }
    return list(filter(holds.get, holds))


def _sizes(config: Config) -> object:
    experts, _ = read_experts(config)
    if experts is None:
        return config.number("hidden_size"), config.values.get("intermediate_size")
    return experts.hidden, experts.intermediate, experts.experts, experts.top_k


def describe_gain(gain: Gain | None, command: str) -> Iterator[str]:
    """`command` is the one that measures the case that was asked about."""
    if gain is None:
        yield f"We have measured no case like this one. `{command}` measures yours."
        return
    features = [f"{gain.drafts} drafts"] * bool(gain.drafts) + ["ReplaySSM"] * gain.has_replay_ssm
    engine = f"{gain.engine} {gain.release}" + f" with {' and '.join(features)}" * any(features)
    share = f"one rank of {gain.ranks}, without its all-reduce, of " * (gain.ranks > 1)
    yield (
        f"The nearest case that we measured is {share}{gain.preset}, with {gain.layers} layers of random {gain.format} "
        f"weights, on one {gain.card} in {engine}."
    )
    if gain.differences:
        yield f"Yours has {', '.join(gain.differences)}, so its gain may differ. `{command}` measures it."
    flags = "with the best flags that we tried" if gain.is_over_best_stock else "without ReplaySSM"
    yield f"Over stock {flags}, it gave:"
    for load in gain.loads:
        figures = {"the tokens a second": load.tokens_a_second, "by the card's time for a step": load.step}
        gains = ", and ".join(f"{ratio:.2f} x {what}" for what, ratio in figures.items() if ratio)
        yield f"  {load.name:6} {load.requests:3} at once: {gains}"
