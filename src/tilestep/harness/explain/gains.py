"""The gain that we measured in a server for the nearest case. `tools/performance_tables.py` writes gains.json."""

from pathlib import Path

import msgspec

from tilestep.harness.explain.forecast import Forecast
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import ExpertSizes, read_experts
from tilestep.harness.models.mixers import layer_count

GAINS = Path(__file__).with_name("gains.json")


class LoadGain(msgspec.Struct):
    name: str
    requests: int
    tokens_a_second: float  # The speed-up by the wall clock.
    step: float | None  # That by the card's time for the median step.


class Gain(msgspec.Struct):
    """One stored run of `serve-bench`, on one card and with random weights."""

    preset: str
    format: str
    layers: int
    drafts: int
    card: str
    vllm: str
    is_over_best_stock: bool  # If not, stock had only our side's flags.
    loads: list[LoadGain]
    differences: list[str] = []  # From the case that was asked about.


def nearest_gain(forecast: Forecast) -> Gain | None:
    """Return a run of the same family, format and kind of decoding, if we would serve the same parts."""
    speculation = forecast.flags.speculative_config
    counts = map(forecast.counts.get, ("moe_layers", "gdn_layers", "decoder_layers"))
    serves_most = all(count and count["served"] > count["declined"] for count in counts)
    if forecast.faults or not serves_most or (speculation and not speculation.is_mtp):
        return None
    ((usual_format, _),) = forecast.served_formats.most_common(1)
    for gain in msgspec.json.decode(GAINS.read_bytes(), type=list[Gain]):
        measured, format = Config.find(gain.preset), "float" if gain.format == "bf16" else gain.format
        is_related = measured.family.removesuffix("_text") == forecast.config.family.removesuffix("_text")
        if is_related and format == usual_format and bool(gain.drafts) == bool(speculation):
            return msgspec.structs.replace(gain, differences=_differences(forecast, measured, gain.layers))
    return None


def _differences(forecast: Forecast, measured: Config, layers: int) -> list[str]:
    flags = forecast.flags
    ranks = flags.tensor_parallel_size * flags.data_parallel_size * flags.pipeline_parallel_size
    holds = {
        "other sizes": _sizes(read_experts(measured)[0]) != _sizes(forecast.experts),
        "another depth": layer_count(forecast.config) != layers,
        "layers that stay with vLLM": any(count["declined"] for count in forecast.counts.values()),
        "another card": not (forecast.card.target and "H100" in forecast.card.target.name),
        "several ranks": ranks > 1,
        "no CUDA graphs": flags.enforce_eager,
        "ReplaySSM": flags.use_replayssm,
    }
    return list(filter(holds.get, holds))


def _sizes(experts: ExpertSizes | None) -> object:
    return experts and (experts.hidden, experts.intermediate, experts.experts, experts.top_k)
