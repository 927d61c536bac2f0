"""What `tilestep explain` prints, for people and for programs."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from tilestep.harness.explain.families import family_of
from tilestep.harness.explain.forecast import Forecast
from tilestep.harness.explain.gains import Case, Gain, describe_gain, nearest_gain
from tilestep.harness.serving.flags import LARGE_GRAPHS, REPLAY_SSM
from tilestep.integrations.common.policy import Card
from tilestep.integrations.common.summary import describe_parts, serves_nothing, shares_of

_MTP = {"method": "mtp", "num_speculative_tokens": 3, "draft_lm_head_quantization": "fp8"}


def as_data(forecast: Forecast, not_followed: Sequence[str]) -> dict[str, Any]:
    parts = shares_of(forecast.counts, forecast.settings.parts)
    if forecast.experts_left_out and "moe" in parts:
        parts["moe"]["reasons"].append(f"this leaves out {forecast.experts_left_out}")
    return {
        "model": forecast.config.source,
        "engine": "vllm",
        "card": card_name(forecast.card),
        "parts": parts,
        "flags": [{"arguments": arguments, "why": why} for arguments, why in _suitable_flags(forecast)],
        "gain": msgspec.to_builtins(_gain(forecast)),
        "notes": list(_notes(forecast, not_followed)),
    }


def as_lines(forecast: Forecast, not_followed: Sequence[str]) -> Iterator[str]:
    nothing = " nothing" * (serves_nothing(forecast.counts) and not forecast.experts_left_out)
    yield f"For {forecast.config.source} on {card_name(forecast.card)}, tilestep in vLLM would serve{nothing}:"
    parts = [part for part in forecast.settings.parts if not (part == "moe" and forecast.experts_left_out)]
    yield from describe_parts(forecast.counts, "vLLM", parts, {})
    if flags := list(_suitable_flags(forecast)):
        yield from ("", "These flags of vLLM's suit it:")
        for arguments, why in flags:
            yield from (f"  {shlex.join(arguments)}", f"    {why}")
    yield from ("", *describe_gain(_gain(forecast), "tilestep serve-bench"))
    if notes := list(_notes(forecast, not_followed)):
        yield from ("", *notes)


def card_name(card: Card) -> str:
    return card.target.name if card.target else "CPU"


def _suitable_flags(forecast: Forecast) -> Iterator[tuple[list[str], str]]:
    """They were measured on the hybrid Qwen models alone."""
    flags, family = forecast.flags, family_of(forecast.config)
    if forecast.card.platform != "cuda" or not (family and family.delta_inputs):
        return
    if not (flags.enforce_eager or flags.compilation_config):
        yield LARGE_GRAPHS, "Steps with prompts then run in CUDA graphs too, with or without tilestep."
    if forecast.drafter_layers and not flags.speculative_config:
        yield ["--speculative-config", json.dumps(_MTP)], "The model has a drafter, which gains most with few requests."
    other = Forecast(
        forecast.config, forecast.card, replace(flags, use_replayssm=not flags.use_replayssm), forecast.settings
    )
    gained = other.served("gdn_layers") - forecast.served("gdn_layers")
    if flags.use_replayssm and gained > 0:
        yield ["--no-use-replayssm"], "We then serve the delta rule too, which gains with up to 32 requests."
    elif not flags.use_replayssm and gained == 0:
        yield (
            [REPLAY_SSM],
            "States are then seldom written, which gains with many requests, or with drafts in vLLM 0.36.",
        )


def _gain(forecast: Forecast) -> Gain | None:
    flags, speculation = forecast.flags, forecast.flags.speculative_config
    if forecast.faults or (speculation and not speculation.is_mtp):
        return None
    case = Case(
        engine="vLLM", config=forecast.config, card=forecast.card, counts=forecast.counts,
        served_formats=forecast.served_formats, speculates=bool(speculation), has_replay_ssm=flags.use_replayssm,
        ranks=flags.tensor_parallel_size * flags.data_parallel_size * flags.pipeline_parallel_size,
        has_graphs=not flags.enforce_eager, has_4_bit_projections=forecast.has_4_bit_projections,
    )  # fmt: skip
    return nearest_gain(case)


def _notes(forecast: Forecast, not_followed: Sequence[str]) -> Iterator[str]:
    yield from (f"vLLM itself would not start, since {fault}." for fault in forecast.faults)
    yield from (f"This leaves out {what}." for what in (forecast.mixers.left_out, forecast.experts_left_out) if what)
    if forecast.has_4_bit_projections:
        yield "Our copies of the 4-bit projections need room beside the cache, so you may have to lower --max-num-seqs."
    if not_followed:
        yield f"This does not take account of {', '.join(not_followed)}, which may change it."
    if (forecast.experts or forecast.mixers.convs) and not family_of(forecast.config):
        yield f"This is an estimate: we have not compared it with vLLM's {forecast.config.family}."
    if forecast.card.platform != "cuda":
        yield "On this device, vLLM's kernels for quantised layers depend on the machine, and so does what we serve."
