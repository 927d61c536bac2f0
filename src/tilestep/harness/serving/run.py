"""Starting the servers, and putting each through the loads."""

import datetime
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from tilestep._core.extras import MissingExtra
from tilestep._core.intmath import round_up
from tilestep.harness.measure.processes import JobFailed, Worker
from tilestep.harness.results.serving_file import PLUGIN, STOCK, ServingRun, Setup, Side, Variant
from tilestep.harness.serving.client import bench_serve
from tilestep.harness.serving.driver import Driver
from tilestep.harness.serving.flags import check_arguments, has_flag, stock_variants, with_sizes
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.server import Server, ServerFailed
from tilestep.harness.serving.shard import SHARDED_PARTS
from tilestep.integrations.vllm.releases import SUPPORTED
from tilestep.integrations.vllm.settings import read_settings


@dataclass
class Job:
    """A comparison in vLLM. The one for SGLang overrides what differs."""

    client: ClassVar[Any] = staticmethod(bench_serve)
    client_name: ClassVar[str] = "vllm bench serve"
    driver: ClassVar[type[Driver]] = Driver

    model: Model
    setup: Setup
    arguments: list[str]  # The setup's, but with their secrets.
    sides: Sequence[str]
    tries_variants: bool  # Whether stock is also run with other flags, to find its best.
    logs: Path | None
    timeout: float

    def __post_init__(self) -> None:
        """Refuse what is hopeless, before anything starts."""
        check_arguments(self.arguments)
        read_settings()
        if self.setup.together and not has_flag(self.arguments, "--kv-cache-memory-bytes"):
            raise ValueError(
                "--together needs the size of each server's cache, or the first would take the whole card; "
                "add, for example: -- --kv-cache-memory-bytes 4G"
            )
        if importlib.util.find_spec("vllm") is None:
            raise MissingExtra(
                f"serve-bench needs vLLM in this environment; run: pip install 'vllm=={SUPPORTED[-1]}.*'"
            )

    def server_arguments(self, scratch: Path, max_tokens: int) -> list[str]:
        sized = with_sizes(self.arguments, self.setup.loads, max_tokens, self.setup.together)
        return [*self.model.server_arguments(scratch, max_tokens), *sized]

    def start(self, side: str, arguments: Sequence[str], log: Path) -> Server:
        return Server(side, arguments, environment_of(side, self.model.ranks), log, self.timeout)

    def stock_variants(self, about: dict[str, Any]) -> list[list[str]]:
        return stock_variants(self.arguments, about["has_replay_ssm"])

    def count_steps(self) -> int:
        """Count the progress steps: a server starts and is checked, and a load is warmed up, repeated and profiled."""
        servers = len(self.sides) + (self.tries_variants and STOCK in self.sides)
        return servers * (2 + len(self.setup.loads) * (self.setup.repeats + 2))


def run_sides(job: Job, begin: Callable[[str], None], keep: Callable[[ServingRun], None]) -> ServingRun:
    """Measure the job's sides. `begin` is told of each step, and `keep` gets the results whenever they grow.

    The plugin's side comes first. If it cannot start or serves nothing, no time is spent on stock.
    """
    setup, sides = job.setup, [side for side in (PLUGIN, STOCK) if side in job.sides]
    longest = round_up(max(load.tokens for load in setup.loads) + 16, 512)
    with (
        tempfile.TemporaryDirectory() as scratch,
        _log_folder(job.logs) as logs,
        Worker(job.client, job.timeout) as client,
    ):
        arguments = job.server_arguments(Path(scratch), longest)

        @contextmanager
        def running(names: Sequence[str], flags: Sequence[str] = ()) -> Iterator[list[Driver]]:
            with ExitStack() as stack:
                servers = []
                for name in names:
                    servers.append(stack.enter_context(job.start(name, [*arguments, *flags], logs / f"{name}.log")))
                try:
                    client([])  # It imports the engine while the servers start.
                except JobFailed as error:
                    raise MissingExtra(f"`{job.client_name}` does not import: {error}") from error
                drivers = []
                for server in servers:
                    begin(f"{server.side}: starting")
                    drivers.append(job.driver(server, client, setup.loads))
                yield drivers

        done: dict[Any, Side] = {}
        for group in [sides] if setup.together else [[side] for side in sides]:
            with running(group) as drivers:
                done |= _measure_sides(drivers, setup, begin)
                keep(ServingRun(setup, done))  # Watching the routes is slow, and must not put the timings at risk.
                _watch_routes(drivers, setup)
            keep(ServingRun(setup, done))
        if job.tries_variants and STOCK in done:
            for flags in job.stock_variants(drivers[-1].about):
                try:
                    with running([f"{STOCK}{flags[0].removeprefix('-')}"], flags) as drivers:
                        _measure_loads(drivers, setup, begin)
                    variant = Variant(flags, drivers[0].timings)
                except ServerFailed as error:  # Such a flag does not go with every model, release or other flag.
                    variant = Variant(flags, {}, str(error).rpartition("\nIts whole log")[0])
                done[STOCK].variants.append(variant)
                keep(ServingRun(setup, done))
    return ServingRun(setup, done)


@contextmanager
def _log_folder(given: Path | None) -> Iterator[Path]:
    """Yield the folder for the logs. A temporary one is kept only if a server failed, as the message names it."""
    folder, keep = given or Path(tempfile.mkdtemp(prefix="tilestep-serve-bench-")), given is not None
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except ServerFailed:
        keep = True
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def environment_of(side: str, ranks: int) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ}
    environment.pop("VLLM_API_KEY", None)
    # With `all`, a part that does not fit is only switched off, as it would be in the user's own server.
    parts = os.environ["TILESTEP_VLLM"] if read_settings().parts else SHARDED_PARTS if ranks > 1 else "all"
    return {**environment, "TILESTEP_VLLM": parts if side == PLUGIN else ""}


def _measure_sides(drivers: Sequence[Driver], setup: Setup, begin: Callable[[str], None]) -> dict[str, Side]:
    log_probs = []
    for driver in drivers:
        begin(f"{driver.server.side}: log probabilities")
        log_probs.append(driver.log_probs())
    _measure_loads(drivers, setup, begin)
    sides = {}
    for driver, own in zip(drivers, log_probs, strict=True):
        name, about, parts = driver.server.side, driver.about, driver.server.call("tilestep_parts")
        seconds = driver.start_seconds if len(drivers) == 1 else None
        today = datetime.date.today().isoformat()
        sides[name] = Side(today, about["machine"], about["tilestep"], driver.timings, own, parts, seconds)
    return sides


def _watch_routes(drivers: Sequence[Driver], setup: Setup) -> None:
    """Only stock's are watched. The plugin's router keeps its choices to itself, and they are the same."""
    for driver, load in product(drivers, setup.loads):
        if driver.server.side == STOCK:
            driver.timings[load.name].routing = driver.routing(load)


def _measure_loads(drivers: Sequence[Driver], setup: Setup, begin: Callable[[str], None]) -> None:
    for load in setup.loads:
        for driver in drivers:
            begin(f"{driver.server.side}: {load.name}, warming up")
            driver.send(load, "warm-up")
        for number in range(setup.repeats):
            for driver in drivers[:: -1 if number % 2 else 1]:  # Neither side always goes first.
                begin(f"{driver.server.side}: {load.name}, repeat {number + 1}")
                driver.timings[load.name].repeats.append(driver.repeat(load, number))
    for driver in drivers:
        for load in setup.loads:  # Profiles come last, since a profiler slows every later launch of its process.
            begin(f"{driver.server.side}: {load.name}, profiling")
            driver.timings[load.name].profile = driver.profile(load)
