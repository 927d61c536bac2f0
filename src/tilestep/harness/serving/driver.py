"""Measuring one server that is ready."""

from dataclasses import replace
from typing import Any

from tilestep.harness.measure.processes import JobFailed, Worker
from tilestep.harness.results.serving_file import PLUGIN, Profile, Repeat, Routing, Timings
from tilestep.harness.serving.agreement import LogProbs, ask_log_probs
from tilestep.harness.serving.client import LATENCIES, client_arguments
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.server import Server, ServerFailed
from tilestep.harness.serving.wave import send_wave
from tilestep.integrations.common.summary import serves_nothing

# A prompt travels as text, so a tokenizer may change its length a little.
_LEAST_SHARE = 0.5
# Routes are watched without CUDA graphs, which is slow. This many steps still make decoding the commonest kind.
_WATCHED_STEPS = 16


class Driver:
    """A server that has become ready, with what it said of itself and its timings so far under each load."""

    length_flag, plugins_variable = "--max-model-len", "VLLM_PLUGINS"

    def __init__(self, server: Server, client: Worker, loads: list[Load]) -> None:
        self.server, self.client = server, client
        self.start_seconds = round(server.wait_until_ready(), 1)
        if server.side == PLUGIN:
            _require_serving(server, self.plugins_variable)
        self.about: dict[str, Any] = server.call("tilestep_describe")
        self.timings = {load.name: Timings([], None) for load in loads}
        for load in loads:  # For a load that is too long, `vllm bench serve` would report only "Bad Request".
            if load.tokens > (most := self.about["max_model_len"]):
                raise ValueError(f"the load {load.name} needs {load.tokens} tokens, and {self.length_flag} is {most}")

    def client_arguments(self, load: Load, seed: int) -> list[str]:
        return client_arguments(self.server, self.about["tokenizer"], load, seed)

    def wave(self, load: Load, purpose: str) -> None:
        send_wave(self.server, load, self.about["vocabulary"], purpose)

    def log_probs(self) -> LogProbs:
        return ask_log_probs(self.server, self.about["vocabulary"], self.about["accepts_any_draft"])

    def send(self, load: Load, purpose: str) -> dict[str, Any]:
        server = self.server
        try:
            result = self.client(self.client_arguments(load, load.seed(purpose)))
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
        hits = self.server.cached_tokens()
        self.server.call("tilestep_start_timing")
        result = self.send(load, f"repeat {number}")
        host_ms = self.server.call("tilestep_stop_timing")["step_ms"]
        # A request of one token has no time between tokens.
        names = LATENCIES if load.output_tokens > 1 else ("ttft", "e2el")
        return Repeat(
            output_tokens_per_second=round(result["output_throughput"], 3),
            median_ms={name: round(result[f"median_{name}_ms"], 3) for name in names},
            p99_ms={name: round(result[f"p99_{name}_ms"], 3) for name in names},
            prompt_tokens=int(result["total_input_tokens"]),
            cached_tokens=self.server.cached_tokens() - hits,
            host_step_ms=host_ms if self.about["has_card"] else None,  # A CPU's steps are all the host's.
        )

    def profile(self, load: Load) -> Profile | None:
        if not self.about["has_card"]:
            return None
        self.server.call("tilestep_start_profile")
        self.wave(load, "profile")
        profile = Profile(**self.server.call("tilestep_stop_profile"))
        return profile if profile.launches else None  # Another profiler, or the driver, may keep the card from us.

    def routing(self, load: Load) -> Routing | None:
        """Count the experts that a step takes, or return None if there are none or a kernel routes for itself."""
        if not self.server.call("tilestep_start_routes")["layers"]:
            return None
        shorter = replace(load, output_tokens=min(load.output_tokens, _WATCHED_STEPS * (1 + self.about["drafts"])))
        self.wave(shorter, "routes")
        seen = self.server.call("tilestep_stop_routes")
        return Routing(**seen) if seen else None


def _require_serving(server: Server, plugins_variable: str) -> None:
    if not (counts := server.call("tilestep_parts")):
        raise ServerFailed(
            f"the plugin server has switched no part on. Install tilestep with pip, see {plugins_variable}, and run "
            f"`tilestep info`. Its whole log is {server.log}"
        )
    if serves_nothing(counts):
        reasons = [f"  {name}: {reason}" for name, count in counts.items() for reason in count["reasons"]]
        heading = "the plugin serves no layer of this model, so there is nothing to compare"
        raise ServerFailed("\n".join((heading, *reasons, f"Its whole log is {server.log}")))
