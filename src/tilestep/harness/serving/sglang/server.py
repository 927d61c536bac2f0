"""One `sglang serve` on loopback, and measuring it."""

import json
import random
import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilestep.harness.measure.processes import Worker
from tilestep.harness.serving.driver import Driver
from tilestep.harness.serving.loads import Load, random_run
from tilestep.harness.serving.server import HOST, Server
from tilestep.harness.serving.sglang.client import client_arguments
from tilestep.harness.serving.sglang.flags import ACCEPTANCE

COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("launcher.py")))
# SGLang cannot restrict a request's tokens. This bias makes one certain, and leaves the others' chances within fp32.
_BIAS = 50.0


class SglangServer(Server):
    def launch(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        self._store = tempfile.TemporaryDirectory()
        dictated = [word for word in arguments if word.startswith(f"{ACCEPTANCE}=")]
        variables = {
            "SGLANG_HOST_IP": HOST,
            "SGLANG_RUST_SERVER": "0",  # Only the Python front end runs the guard.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # The guard leaves /health open.
            # The ranks meet in a file, since torch's own store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._store.name}/store",
            **dict(word.split("=", 1) for word in dictated),
        }
        # SGLang's own warm-up would knock with no secret.
        flags = [*(word for word in arguments if word not in dictated), "--skip-server-warmup", "--enable-metrics"]
        # The probe's route asks for this key. Others can read it, but it opens nothing without the guard's secret.
        key = secrets.token_hex()
        self.headers["Authorization"] = f"Bearer {key}"
        return [*COMMAND, *flags, "--admin-api-key", key], variables

    def wait_until_ready(self) -> float:
        seconds = super().wait_until_ready()
        self._ask("/freeze_gc")
        return seconds

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._store.cleanup()

    def call(self, method: str) -> Any:
        self.post("/set_internal_state", {"server_args": {method: 1}})
        return json.loads(self._ask("/server_info"))["internal_states"][0]["tilestep"]

    def cached_tokens(self) -> int:
        return self.counter("cached_tokens", "sglang")

    def generate(self, prompts: Any, steps: int, sampling: dict[str, Any] | None = None, **more: Any) -> Any:
        sampling = {"max_new_tokens": steps, "temperature": 0, "ignore_eos": True, **(sampling or {})}
        return self.post("/generate", {"input_ids": prompts, "sampling_params": sampling, **more})

    def watch(self, prompt: list[int], salt: str, steps: int, dictated: int, watched: list[int]) -> list[list[Any]]:
        """These are relative to the dictated token's, since SGLang takes them after the bias."""
        wanted = {"return_logprob": True, "token_ids_logprob": watched, "cache_salt": salt}
        answer = self.generate(prompt, steps, {"logit_bias": {str(dictated): _BIAS}}, **wanted)
        return [[value for value, *_ in step] for step in answer["meta_info"]["output_token_ids_logprobs"]]


class SglangDriver(Driver):
    length_flag, plugins_variable = "--context-length", "SGLANG_PLUGINS"
    server: SglangServer

    def __init__(self, server: Server, client: Worker, loads: list[Load]) -> None:
        super().__init__(server, client, loads)
        for load in loads:  # SGLang would quietly let the rest wait.
            if load.concurrency > (most := self.about["max_requests"]):
                raise server.failure(
                    f"has states for {most} requests at once, and the load {load.name} has {load.concurrency}; "
                    "name smaller loads, or add: -- --disable-radix-cache"
                )

    def client_arguments(self, load: Load, seed: int) -> list[str]:
        return client_arguments(self.server, self.about["tokenizer"], load, seed)

    def wave(self, load: Load, purpose: str) -> None:
        """SGLang hands the prompts of one request to its scheduler together, so both sides take the same steps."""
        draw = random.Random(load.seed(purpose))
        prompts = [random_run(draw, self.about["vocabulary"], load.input_tokens) for _ in range(load.concurrency)]
        self.server.generate(prompts, load.output_tokens)

    def routing(self, load: Load) -> None:
        """The distinct experts are counted only in vLLM."""
