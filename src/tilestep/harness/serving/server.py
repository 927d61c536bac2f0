"""One `vllm serve` on loopback: starting it, asking it things, and saying why it failed."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from tilestep.harness.serving import guard
from tilestep.harness.serving.redaction import HIDDEN, secrets_in, without_hub_token

HOST = "127.0.0.1"
COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("launcher.py")), "serve")
_PROBE = "tilestep.harness.serving.probe.Probe"
_GUARD = f"{guard.__name__}.{guard.Guard.__name__}"
# The sockets that an engine's processes open among themselves stay on this machine too.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# What vLLM puts before a line, such as "(EngineCore pid=7) ERROR 12-26 10:00:00 [core.py:9] ".
_LOG_PREFIX = re.compile(r"(\(\w+ pid=\d+\) ?)?((?P<level>[A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] ?)?")
# A traceback's frames are indented, and so are the further lines of its message. vLLM also prints a harmless one for
# each optional package that it "failed to import".
_TRACEBACK = re.compile(r"(?<!failed to import\n)Traceback \(most recent call last\):\n(?: .*\n)+(.+(?:\n .*){0,8})")
# A compiled operator logs its real error on a line of its own, and then raises one that says only that it failed.
_NATIVE_ERROR = re.compile(r"\[E\d{4} [^\]]*\] (.+)")
_MOST_ERRORS = 4
_SECRETS = "SERVE_BENCH_HIDE"  # For `keeper.py`.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerFailed(ValueError):
    """The server ended, refused a request or did not answer."""


class Server(AbstractContextManager["Server"]):
    """A server that starts at once, and ends with the `with` block or this process. `timeout` bounds each wait."""

    def __init__(
        self, side: str, arguments: Sequence[str], environment: Mapping[str, str], log: Path, timeout: float
    ) -> None:
        self.side, self.log, self._timeout, self._started = side, log, timeout, time.monotonic()
        # Requests carry this name, so another server that took the port first could not answer them.
        self.model = f"{side}-{secrets.token_hex(4)}"
        secret = secrets.token_hex()
        self.headers, self._secrets = {guard.HEADER: secret}, [secret, *secrets_in(arguments)]
        with socket.socket() as free:
            free.bind((HOST, 0))
            self.port = free.getsockname()[1]
        arguments, hub = without_hub_token(arguments)
        address = ["--host", HOST, "--port", str(self.port), "--served-model-name", self.model]
        command, variables = self.launch([*arguments, *address])
        variables = {**environment, **hub, **_LOOPBACK, **variables, guard.VARIABLE: secret}
        with open(log, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**variables, _SECRETS: json.dumps([HIDDEN, *self._secrets])},
                start_new_session=True,
            )

    def launch(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command, and the variables that it needs."""
        command = [*COMMAND, *arguments, "--middleware", _GUARD, "--worker-extension-cls", _PROBE]
        # Development mode opens /collective_rpc, and only the Python front end runs the guard in front of that.
        guarded = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_RUST_FRONTEND": "0"}
        return command, {"VLLM_HOST_IP": HOST, "VLLM_DP_MASTER_IP": HOST, **guarded}

    def __exit__(self, *exception: object) -> None:
        self._keeper.communicate()

    def wait_until_ready(self) -> float:
        """The seconds since it was started."""
        while time.monotonic() - self._started < self._timeout:
            if (status := self._keeper.poll()) is not None:
                raise self.failure(f"ended with status {status} before it was ready")
            with suppress(OSError, HTTPException), _direct.open(self._url("/health"), timeout=5):
                return time.monotonic() - self._started
            time.sleep(0.2)
        raise self.failure(f"was not ready after {self._timeout:g} s; --timeout gives it longer")

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        return json.loads(self._ask(path, json.dumps(body).encode()))

    def call(self, method: str) -> Any:
        """What a method of the probe returns in the first worker."""
        return self.post("/collective_rpc", {"method": method})["results"][0]

    def cached_tokens(self) -> int:
        return self.counter("prefix_cache_hits")

    def watch(self, prompt: list[int], salt: str, steps: int, dictated: int, watched: list[int]) -> list[list[Any]]:
        """At each step, the log probability of each `watched` token, while every new token is the `dictated` one."""
        sampling = {"max_tokens": steps, "temperature": 0, "ignore_eos": True, "allowed_token_ids": [dictated]}
        wanted = {"logprobs": 1, "logprob_token_ids": watched, "return_tokens_as_token_ids": True}
        body = {"model": self.model, "prompt": prompt, "cache_salt": salt, **sampling, **wanted}
        answer = self.post("/v1/completions", body)["choices"][0]["logprobs"]["top_logprobs"]
        return [[step.get(f"token_id:{token}") for token in watched] for step in answer]

    def counter(self, name: str, engine: str = "vllm") -> int:
        """A Prometheus counter, summed over its labels."""
        values = re.findall(
            rf"^{engine}:{name}_total(?:\{{.*\}})? (\S+)$", self._ask("/metrics").decode(), re.MULTILINE
        )
        return round(sum(map(float, values)))

    def failure(self, what: str) -> ServerFailed:
        cause = cause_in_log(self.log.read_text("utf-8", errors="replace"))
        for secret in self._secrets:
            what = what.replace(secret, HIDDEN)
        return ServerFailed(f"the {self.side} server {what}\n{cause}\nIts whole log is {self.log}")

    def _url(self, path: str) -> str:
        return f"http://{HOST}:{self.port}{path}"

    def _ask(self, path: str, data: bytes | None = None) -> bytes:
        request = urllib.request.Request(self._url(path), data, {"Content-Type": "application/json", **self.headers})
        try:
            with _direct.open(request, timeout=self._timeout) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise self.failure(f"refused {path}: {error.read().decode(errors='replace')[:400]}") from error
        except (OSError, HTTPException) as error:
            raise self.failure(f"did not answer {path}: {error}") from error


def cause_in_log(log: str) -> str:
    """The log's errors, each once and in order, or else the log's last lines."""
    log, lines = _COLOUR.sub("", log), []
    for line in log.splitlines():
        prefix: Any = _LOG_PREFIX.match(line)
        if prefix["level"] not in ("DEBUG", "INFO", "WARNING") and line[prefix.end() :].strip():
            lines.append(line[prefix.end() :].rstrip())
    text = "\n".join(lines)
    errors = list(dict.fromkeys([*_NATIVE_ERROR.findall(text)[:1], *_TRACEBACK.findall(text)]))[:_MOST_ERRORS]
    shown = "\n".join(errors).splitlines() or log.strip().splitlines()[-8:] or ["(its log is empty)"]
    return "\n".join(f"  {line[:600]}" for line in shown)
