"""`tilestep explain`."""

import json as json_module
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from tilestep.cli.console import out
from tilestep.cli.options import Engine
from tilestep.harness.explain import report
from tilestep.harness.explain.cards import CARDS, card_named, default_card
from tilestep.harness.explain.flags import MAX_RANKS, read_flags
from tilestep.harness.explain.forecast import Forecast
from tilestep.harness.explain.sglang import flags as sglang_flags
from tilestep.harness.explain.sglang.forecast import SglangForecast
from tilestep.harness.models.config import Config
from tilestep.harness.models.mixers import layer_count
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.models.schemes import FORMATS, quantization_config
from tilestep.integrations.vllm.settings import read_settings


def explain(
    model: Annotated[str, typer.Argument(help="A folder, a config.json, a hub name or a preset.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="After `--`: the flags of the engine's server.")] = None,
    format: Annotated[str | None, typer.Option(help=f"In place of the config's own: {', '.join(FORMATS)}.")] = None,
    tp: Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, help="The tensor-parallel size.")] = None,
    card: Annotated[
        str | None, typer.Option(help=f"{', '.join(CARDS)}. The default is this machine's card, or else H100.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="The engine that serves it.")] = Engine.vllm,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for a program.")] = False,
) -> None:
    """Say which layers of a model the plugin would serve, and why not the others. It reads only the config."""
    chosen = default_card() if card is None else card_named(card)
    if engine is Engine.sglang:
        in_sglang = sglang_flags.read_flags(arguments or [], tp)
        told = SglangForecast(_config_of(model, format), chosen, in_sglang)
        data, lines = told.as_data, told.as_lines
    else:
        (flags, not_followed), settings = read_flags(arguments or [], tp), read_settings(even_if_off=True)
        forecast = Forecast(_config_of(model, format), chosen, flags, settings)
        data, lines = partial(report.as_data, forecast, not_followed), partial(report.as_lines, forecast, not_followed)
    out.print(*([json_module.dumps(data(), indent=2)] if json else lines()), sep="\n", soft_wrap=True)


def _config_of(model: str, format: str | None) -> Config:
    config = Config.find(model, "the model")
    preset = next((preset for preset in PRESETS.values() if preset.config is config.values), None)
    if preset is not None:  # It has no scheme of its own.
        format = format or (preset.format if model.lower() == preset.hub_name.lower() else "bf16")
        config = replace(config, source=f"the preset of {config.source}")
    if format is not None:
        scheme = quantization_config(format, layer_count(config))
        values = {**config.values, "quantization_config": scheme, "dtype": "bfloat16"}
        config = replace(config, source=f"{config.source} in {format}", values=values)
    return config
