"""Take the table of docs/models.md: each model and format in vLLM, with `TILESTEP_VLLM=all` and without.

The servers and profiles are those of `serve-bench`. As many servers as fit the card start together, and then take turns
on it. They share the host throughout, so only the card's busy time is taken. A run's figures go to FOLDER/NAME.json,
and each side's log and kernels beside it.
"""

import argparse
import datetime
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import card_turns
from model_runs import RUNS, Run

from tilestep.harness.results.serving_file import PLUGIN, STOCK, Profile
from tilestep.harness.serving import server
from tilestep.harness.serving.agreement import judge
from tilestep.harness.serving.driver import Driver
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.run import environment_of

MARLIN = "stock-marlin"
MAX_TOKENS, PROMPT_REPEATS, TIMEOUT = 8192, 3, 1800
REST_SECONDS = 0.5  # A card lowers its clock under a long matmul, and the next server's wave must not start with that.
CARD = threading.Lock()


class SharingServer(server.Server):
    """Within a `turn`, a wave that has been queued starts only when the card has rested from every other."""

    turn: ExitStack | None = None

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        if path == "/resume" and self.turn is not None:
            self.turn.enter_context(CARD)
            time.sleep(REST_SECONDS)
        return super().post(path, body)


class Side:
    """One server of a run. It imports as soon as it is launched, and touches the card once it is admitted."""

    def __init__(self, name: str, run: Run, side: str, folder: Path, scratch: Path) -> None:
        self.name, self.run, self.side, self.gb = f"{name}-{side}", run, side, run.gb(side == PLUGIN)
        self.profiles: dict[str, Profile] = {}
        self.has_failed, self._folder, self._scratch = False, folder, scratch / self.name

    @property
    def has_ended(self) -> bool:
        return bool(self.profiles) or self.has_failed

    def launch(self) -> None:
        self._scratch.mkdir()
        run = self.run
        self.model = Model.find(run.model, run.layers, run.format, run.ranks)
        arguments = [*self.model.server_arguments(self._scratch, MAX_TOKENS), f"--max-model-len={MAX_TOKENS}"]
        arguments += run.flags("marlin" if self.side == MARLIN else "auto")
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parent))))
        added = {card_turns.VARIABLE: str(self._scratch / "admitted"), "PYTHONPATH": path}
        variables = environment_of(self.side, run.ranks) | added | {"VLLM_ENGINE_READY_TIMEOUT_S": str(TIMEOUT)}
        self.server = SharingServer(self.side, arguments, variables, self._folder / f"{self.name}.log", TIMEOUT)

    def admit(self) -> None:
        (self._scratch / "admitted").touch()

    def warm_up(self) -> None:
        self.driver = Driver(self.server, None, self.run.loads())
        self.log_probs = self.driver.log_probs()
        for load in self.run.loads():
            self.driver.wave(load, "warm-up")

    def measure(self) -> None:
        for load in self.run.loads():  # A prompt is one step, so it takes several to have a median.
            taken = [self._profile(load, number) for number in range(PROMPT_REPEATS if load.output_tokens == 1 else 1)]
            self.profiles[load.name] = sorted(taken, key=lambda profile: profile.step_ms or 0)[len(taken) // 2]
        details = {"parts": self.server.call("tilestep_parts"), "log_probs": asdict(self.log_probs)}
        details["loads"] = {name: asdict(profile) for name, profile in self.profiles.items()}
        (self._folder / f"{self.name}.json").write_text(json.dumps(details))

    def _profile(self, load: Load, number: int) -> Profile:
        self.server.call("tilestep_start_profile")
        with ExitStack() as self.server.turn:
            self.driver.wave(load, f"profile {number}")
        return Profile(**self.server.call("tilestep_stop_profile"))

    def attempt(self, step: Callable[["Side"], None]) -> None:
        if self.has_failed:
            return
        try:
            step(self)
            print(time.strftime("%X"), self.name, f"{step.__name__}: done", flush=True)
        except ValueError as error:
            self.has_failed = True
            print(time.strftime("%X"), self.name, error, flush=True)


def in_rounds(sides: list[Side], gb: float) -> list[list[Side]]:
    """Each side joins the first round that has room for it."""
    rounds: list[list[Side]] = []
    for side in sides:
        if (roomy := next((own for own in rounds if sum(each.gb for each in own) + side.gb <= gb), None)) is None:
            rounds.append(roomy := [])
        roomy.append(side)
    return rounds


def together(step: Callable[[Side], object], sides: list[Side]) -> None:
    with ThreadPoolExecutor(len(sides) or 1) as pool:
        list(pool.map(step, sides))


def take_round(sides: list[Side], following: list[Side]) -> None:
    together(Side.admit, sides)
    together(Side.launch, following)
    together(lambda side: side.attempt(Side.warm_up), sides)
    together(lambda side: side.attempt(Side.measure), sides)
    together(lambda side: side.server.__exit__(), sides)


def figures_of(sides: dict[str, Side]) -> dict[str, Any]:
    """Under each load, each side has the milliseconds of its median step and of its whole wave."""
    ours = sides[PLUGIN]
    run, about, verdict = ours.run, ours.driver.about, judge(sides[STOCK].log_probs, ours.log_probs)
    loads = {
        load: {
            name: [side.profiles[load].step_ms, round(sum(side.profiles[load].kernel_ms.values()), 3)]
            for name, side in sides.items()
        }
        for load in ours.profiles
    }
    model = {"preset": run.model, "format": run.format, "layers": run.layers, "ranks": run.ranks, "drafts": run.drafts}
    where = {"date": datetime.date.today().isoformat(), "machine": about["machine"], "tilestep": about["tilestep"]}
    return {**model, **where, "flags": run.flags(), "log_probs": verdict._asdict(), "loads": loads}


def store(path: Path, sides: dict[str, Side]) -> str | None:
    """Write a run's figures and return its verdict. Marlin alone may have failed, as it does with an older driver."""
    done = {name: side for name, side in sides.items() if not side.has_failed}
    if not {STOCK, PLUGIN} <= set(done):
        return None
    figures = figures_of(done)
    path.write_text(json.dumps(figures, indent=1) + "\n")
    return figures["log_probs"]["kind"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=RUNS, metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--gb", type=float, required=True, help="the card's memory: 150 for an H200, 85 for an H100")
    parser.add_argument("--layers", type=int, help="keep only so many of each model")
    parser.add_argument("--requests", type=int, default=256, help="the most at once")
    options, failed = parser.parse_args(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(server, "_PROBE", "card_turns.Probe"):
        runs = {}
        for name in options.runs:
            run = RUNS[name]._replace(kept_layers=options.layers, requests=min(RUNS[name].requests, options.requests))
            names = (STOCK, PLUGIN, *[MARLIN] * run.tries_marlin)
            runs[name] = {side: Side(name, run, side, options.folder, Path(scratch)) for side in names}
        rounds = in_rounds([side for sides in runs.values() for side in sides.values()], options.gb)
        together(Side.launch, rounds[0])
        for sides, following in zip(rounds, [*rounds[1:], []], strict=True):
            take_round(sides, following)
            failed += [side.name for side in sides if side.has_failed]
            for name in [name for name, own in runs.items() if all(side.has_ended for side in own.values())]:
                if store(options.folder / f"{name}.json", runs.pop(name)) == "disagree":
                    failed.append(f"{name}, whose sides disagree")
    sys.exit(f"these failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
