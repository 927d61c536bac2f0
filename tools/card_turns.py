"""`tilestep serve-bench` for one side, on a card that it shares. `model_figures.py` starts it, and gives it its turns.

The two talk through empty files in the folder that CARD_TURNS names. We wait for `start` before the worker touches the
card, and for `time` before a load is timed. We write `warm` and `timed`.
"""

import os
import runpy
import time
from pathlib import Path
from typing import Any
from unittest import mock

from tilestep.harness.serving import run, server
from tilestep.harness.serving.driver import Driver

VARIABLE = "CARD_TURNS"


def wait_for(name: str) -> None:
    while not Path(os.environ[VARIABLE], name).exists():
        time.sleep(0.1)


def __getattr__(name: str) -> Any:
    """vLLM asks for its worker's extension when it has imported all else, and has not yet started the card."""
    if name != "Probe":
        raise AttributeError(name)
    from tilestep.harness.serving.probe import Probe

    wait_for("start")
    return Probe


def main() -> None:
    measure, send = run._measure_loads, Driver.send

    def unless_warming_up(driver: Driver, load: Any, purpose: str) -> Any:
        return purpose == "warm-up" or send(driver, load, purpose)

    def in_turn(drivers: list[Driver], setup: Any, begin: Any) -> None:
        for load in setup.loads:
            drivers[0].send(load, "warm-up")
            drivers[0].wave(load, "warm-up of the profile")
        Path(os.environ[VARIABLE], "warm").touch()
        wait_for("time")
        with mock.patch.object(Driver, "send", unless_warming_up):
            measure(drivers, setup, begin)
        Path(os.environ[VARIABLE], "timed").touch()

    with (
        mock.patch.multiple(run, _measure_loads=in_turn, _watch_routes=lambda *_: None),
        mock.patch.object(server, "_PROBE", "card_turns.Probe"),
    ):
        runpy.run_module("tilestep", run_name="__main__")


if __name__ == "__main__":
    main()
