"""Starting the servers, and putting each through the loads."""

import datetime
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilestep._core.extras import MissingExtra
from tilestep._core.intmath import round_up
from tilestep.harness.measure.processes import JobFailed, Worker
from tilestep.harness.results.serving_file import PLUGIN, Profile, Repeat, Setup, Side, Timings
from tilestep.harness.serving.agreement import ask_log_probs
from tilestep.harness.serving.client import LATENCIES, bench_serve, client_arguments
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.server import HOST, Server, ServerFailed, check_arguments, has_flag
from tilestep.harness.serving.wave import send_wave
from tilestep.integrations.vllm.plugin import TESTED_VLLM
from tilestep.integrations.vllm.settings import read_settings

# A prompt travels as text, so a tokenizer may change its length a little.
_LEAST_SHARE = 0.5
_FEWEST_REQUESTS = 64


def check_setup(setup: Setup) -> None:
    """Refuse what is hopeless, before anything starts."""
    check_arguments(setup.arguments)
    read_settings()
    if setup.together and not has_flag(setup.arguments, "--kv-cache-memory-bytes"):
        raise ValueError(
            "--together needs the size of each server's cache, or the first would take the whole card; "
            "add, for example: -- --kv-cache-memory-bytes 4G"
        )
    if importlib.util.find_spec("vllm") is None:
        raise MissingExtra(f"serve-bench needs vLLM in this environment; run: pip install 'vllm=={TESTED_VLLM}.*'")


def count_steps(setup: Setup, sides: Sequence[str]) -> int:
    """Each side starts and is checked, and each load is warmed up, repeated and profiled."""
    return len(sides) * (2 + len(setup.loads) * (setup.repeats + 2))


def run_sides(
    model: Model, setup: Setup, sides: Sequence[str], logs: Path | None, timeout: float, begin: Callable[[str], None]
) -> Generator[tuple[str, Side], None, None]:
    """Yields each side's name and results once it is done. `begin` is told of each step."""
    longest = round_up(max(load.tokens for load in setup.loads) + 16, 512)
    with tempfile.TemporaryDirectory() as scratch, _log_folder(logs) as logs, Worker(bench_serve, timeout) as client:
        arguments = [*model.server_arguments(Path(scratch), longest), *server_flags(setup, longest)]
        for group in [sides] if setup.together else [[side] for side in sides]:
            with ExitStack() as running:
                servers = [
                    running.enter_context(Server(side, arguments, _environment(side), logs / f"{side}.log", timeout))
                    for side in group
                ]
                try:
                    client([])  # It imports vLLM while the servers start.
                except JobFailed as error:
                    raise MissingExtra(f"`vllm bench serve` does not import: {error}") from error
                results = _measure([_Driver.ready(server, client, begin) for server in servers], setup, begin)
            yield from zip(group, results, strict=True)


def server_flags(setup: Setup, max_tokens: int) -> list[str]:
    """The user's own, after our defaults for those that they left out."""
    defaults = {"--max-model-len": str(max_tokens)}
    if setup.together:  # A hybrid model does not start unless its cache has a state for each of `--max-num-seqs`.
        requests = max(_FEWEST_REQUESTS, *(load.concurrency for load in setup.loads))
        defaults |= {"--gpu-memory-utilization": "0.05", "--max-num-seqs": str(requests)}
    missing = [flag for flag in defaults if not has_flag(setup.arguments, flag)]
    return [*(word for flag in missing for word in (flag, defaults[flag])), *setup.arguments]


@contextmanager
def _log_folder(given: Path | None) -> Iterator[Path]:
    """A temporary folder is kept only if a server failed, since the message then names it."""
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


def _environment(side: str) -> dict[str, str]:
    environment = {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1", **os.environ}
    environment.pop("VLLM_API_KEY", None)
    environment["TILESTEP_VLLM"] = (",".join(read_settings().parts) or "all") if side == PLUGIN else ""
    return environment


@dataclass
class _Driver:
    """A server that is ready, with what it said of itself."""

    server: Server
    client: Worker
    about: dict[str, Any]
    start_seconds: float

    @classmethod
    def ready(cls, server: Server, client: Worker, begin: Callable[[str], None]) -> "_Driver":
        begin(f"{server.side}: starting")
        seconds = server.wait_until_ready()
        if server.side == PLUGIN and not server.call("tilestep_parts"):
            raise server.failure("has not loaded the plugin. Install tilestep with pip, and see VLLM_PLUGINS")
        return cls(server, client, server.call("tilestep_describe"), round(seconds, 1))

    def send(self, load: Load, purpose: str) -> dict[str, Any]:
        server = self.server
        try:
            result = self.client(
                client_arguments(server.port, server.model, self.about["tokenizer"], load, load.seed(purpose))
            )
        except JobFailed as error:
            raise server.failure(f"did not get through the load {load.name}: {error}") from error
        if result["completed"] < load.prompts:
            failed, reason = load.prompts - int(result["completed"]), result["error"].strip().rpartition("\n")[2]
            raise server.failure(f"failed {failed} of the {load.prompts} requests of the load {load.name}: {reason}")
        wanted = load.prompts * load.input_tokens
        if not _LEAST_SHARE <= result["total_input_tokens"] / wanted <= 1 / _LEAST_SHARE:
            raise ValueError(
                f"the prompts of the load {load.name} came to {result['total_input_tokens']:.0f} tokens, and not "
                f"{wanted}: the model's tokenizer does not read back what it writes"
            )
        return result

    def repeat(self, load: Load, number: int) -> Repeat:
        hits = self.server.counter("prefix_cache_hits")
        result = self.send(load, f"repeat {number}")
        # A request of one token has no time between tokens.
        names = LATENCIES if load.output_tokens > 1 else ("ttft", "e2el")
        return Repeat(
            output_tokens_per_second=round(result["output_throughput"], 3),
            median_ms={name: round(result[f"median_{name}_ms"], 3) for name in names},
            p99_ms={name: round(result[f"p99_{name}_ms"], 3) for name in names},
            prompt_tokens=int(result["total_input_tokens"]),
            cached_tokens=self.server.counter("prefix_cache_hits") - hits,
        )

    def profile(self, load: Load) -> Profile | None:
        if not self.about["has_card"]:
            return None
        self.server.call("tilestep_start_profile")
        send_wave(self.server, load, self.about["vocabulary"])
        profile = Profile(**self.server.call("tilestep_stop_profile"))
        return profile if profile.launches else None  # Another profiler, or the driver, may keep the card from us.


def _measure(drivers: Sequence[_Driver], setup: Setup, begin: Callable[[str], None]) -> list[Side]:
    sides = []
    for driver in drivers:
        for load in setup.loads:  # `vllm bench serve` would report only "Bad Request".
            if load.tokens > (most := driver.about["max_model_len"]):
                raise ValueError(f"the load {load.name} needs {load.tokens} tokens, and --max-model-len is {most}")
        begin(f"{driver.server.side}: log probabilities")
        log_probs, about = ask_log_probs(driver.server, driver.about["vocabulary"]), driver.about
        timings = {load.name: Timings([], None) for load in setup.loads}
        sides.append(Side(datetime.date.today().isoformat(), about["machine"], about["tilestep"], timings, log_probs))
        sides[-1].start_seconds = driver.start_seconds if len(drivers) == 1 else None
    pairs = list(zip(drivers, sides, strict=True))
    for load in setup.loads:
        for driver in drivers:
            begin(f"{driver.server.side}: {load.name}, warming up")
            driver.send(load, "warm-up")
        for number in range(setup.repeats):
            for driver, side in pairs[:: -1 if number % 2 else 1]:  # Neither side always goes first.
                begin(f"{driver.server.side}: {load.name}, repeat {number + 1}")
                side.loads[load.name].repeats.append(driver.repeat(load, number))
    for driver, side in pairs:
        for load in setup.loads:  # Profiles come last, since a profiler slows every later launch of its process.
            begin(f"{driver.server.side}: {load.name}, profiling")
            side.loads[load.name].profile = driver.profile(load)
        side.parts = driver.server.call("tilestep_parts")
    return sides
