"""`tilestep explain`."""

import json as json_module
from dataclasses import replace
from enum import Enum
from typing import Annotated

import typer

from tilestep.cli.console import out
from tilestep.harness.explain import report
from tilestep.harness.explain.cards import CARDS, card_named, default_card
from tilestep.harness.explain.flags import MAX_RANKS, read_flags
from tilestep.harness.explain.forecast import Forecast
from tilestep.harness.models.config import Config
from tilestep.harness.models.mixers import layer_count
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.models.schemes import FORMATS, quantization_config
from tilestep.integrations.vllm.settings import read_settings


class Engine(str, Enum):
    vllm = "vllm"


def explain(
    model: Annotated[str, typer.Argument(help="A folder, a config.json, a hub name or a preset.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="After `--`: the flags of `vllm serve`.")] = None,
    format: Annotated[str | None, typer.Option(help=f"In place of the config's own: {', '.join(FORMATS)}.")] = None,
    tp: Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, help="The tensor-parallel size.")] = None,
    card: Annotated[
        str | None, typer.Option(help=f"{', '.join(CARDS)}. The default is this machine's card, or else H100.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="The engine that serves it.")] = Engine.vllm,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for a program.")] = False,
) -> None:
    """Say which layers of a model the plugin would serve, and why not the others. It reads only the config."""
    chosen, (flags, not_followed) = (
        default_card() if card is None else card_named(card),
        read_flags(arguments or [], tp),
    )
    settings, config = read_settings(even_if_off=True), Config.find(model, "the model")
    preset = next((preset for preset in PRESETS.values() if preset.config is config.values), None)
    if preset is not None:  # It has no scheme of its own.
        format = format or (preset.format if model.lower() == preset.hub_name.lower() else "bf16")
        config = replace(config, source=f"the preset of {config.source}")
    if format is not None:
        scheme = quantization_config(format, layer_count(config))
        values = {**config.values, "quantization_config": scheme, "dtype": "bfloat16"}
        config = replace(config, source=f"{config.source} in {format}", values=values)
    forecast = Forecast(config, chosen, flags, settings)
    if json:
        out.print(json_module.dumps(report.as_data(forecast, not_followed), indent=2), soft_wrap=True)
    else:
        out.print(*report.as_lines(forecast, not_followed), sep="\n", soft_wrap=True)
