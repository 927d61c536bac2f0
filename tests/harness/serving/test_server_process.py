"""A server's life as a process. A few lines of Python stand where `vllm serve` would."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tilestep.harness.serving import guard, server
from tilestep.harness.serving.agreement import ask_log_probs
from tilestep.harness.serving.server import Server, ServerFailed, cause_in_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="vLLM serves on Linux")

# Like vLLM, it has a worker process, and this one would live on.
SLEEPER = """
import os, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
print(os.getpid(), worker.pid, flush=True)
"""
# It gives each token that is asked about a log probability of -1, but gives ODD for one of them in the second step.
ANSWERER = """
import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        names = [f"token_id:{token}" for token in asked["logprob_token_ids"]]
        steps = [dict.fromkeys(names, -1.0) for _ in range(asked["max_tokens"])]
        steps[1][names[-1]] = json.loads("ODD")
        self.do_GET()
        self.wfile.write(json.dumps({"choices": [{"logprobs": {"top_logprobs": steps}}]}).encode())

ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""
PARENT = f"""
import os, pathlib, sys
from tilestep.harness.serving import server
server.COMMAND = (sys.executable, "-c", {SLEEPER + "time.sleep(200)"!r})
with server.Server("stock", [], os.environ, pathlib.Path(sys.argv[1]), 200) as running:
    running.wait_until_ready()
"""


def eventually(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.1)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def started(script, tmp_path, monkeypatch, timeout=100):
    monkeypatch.setattr(server, "COMMAND", (sys.executable, "-c", script))
    return Server("stock", [], os.environ, tmp_path / "log", timeout)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_the_command(tmp_path, how):
    log = tmp_path / "log"
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){PARENT}"
    with subprocess.Popen([sys.executable, "-c", script, log], stderr=subprocess.DEVNULL) as parent:
        pids = eventually(lambda: log.exists() and log.read_text().endswith("\n") and log.read_text().split())
        assert len(pids) == 2 and not any(map(has_ended, pids))
        parent.send_signal(how)
    assert eventually(lambda: all(map(has_ended, pids)))


def test_a_crash_shows_its_cause_and_leaves_no_worker(tmp_path, monkeypatch):
    with started(SLEEPER + "raise MemoryError('the card is full')", tmp_path, monkeypatch) as crashing:
        message = "stock server ended with status 1 before it was ready\n  MemoryError: the card is full\nIts whole log"
        with pytest.raises(ServerFailed, match=message):
            crashing.wait_until_ready()
    pids = (tmp_path / "log").read_text().split()[:2]
    assert eventually(lambda: all(map(has_ended, pids)))


def test_a_server_shows_no_secret_and_stays_on_loopback(tmp_path, monkeypatch):
    script = (
        "import os, sys; print(sys.argv, os.environ); print(os.environ['HF_TOKEN'][::-1], '--hf-token' in sys.argv)"
    )
    monkeypatch.setattr(server, "COMMAND", (sys.executable, "-c", script))
    arguments = ["--hf-token", "hf_hidden", "--model-loader-extra-config", '{"s3_secret_access_key": "also-hidden"}']
    environment = {**os.environ, "VLLM_HOST_IP": "0.0.0.0"}
    with (
        Server("stock", arguments, environment, tmp_path / "log", 100) as ended,
        pytest.raises(ServerFailed) as failure,
    ):
        ended.wait_until_ready()
    log = (tmp_path / "log").read_text()
    assert "neddih_fh False" in log and "'VLLM_HOST_IP': '127.0.0.1'" in log
    assert not any(
        secret in log + str(failure.value) for secret in ("hf_hidden", "also-hidden", *ended.headers.values())
    )
    assert (tmp_path / "log").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("path", "secret", "status"),
    [
        ("/collective_rpc", b"right", 200),
        ("/health", None, 200),
        *(
            (path, secret, 403)
            for path in ("/collective_rpc", "/pause", "/tokenize", "/v1/completions")
            for secret in (None, b"", b"no")
        ),
    ],
)
def test_only_a_request_with_the_runs_secret_gets_through(monkeypatch, path, secret, status):
    monkeypatch.setenv(guard.VARIABLE, "right")
    sent, headers = [], [] if secret is None else [(guard.HEADER.encode(), secret)]

    async def send(message):
        sent.append(message)

    async def app(scope, receive, send):
        await send({"status": 200})

    asyncio.run(guard.Guard(app)({"type": "http", "path": path, "headers": headers}, None, send))
    assert sent[0]["status"] == status


def test_a_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    with (
        started("import time; time.sleep(200)", tmp_path, monkeypatch, timeout=1) as silent,
        pytest.raises(ServerFailed, match="not ready after 1 s; --timeout"),
    ):
        silent.wait_until_ready()


def log_probs_with(odd, tmp_path, monkeypatch):
    with started(ANSWERER.replace("ODD", odd), tmp_path, monkeypatch) as running:
        running.wait_until_ready()
        return ask_log_probs(running, 1000, accepts_any_draft=False)


def test_a_servers_finite_log_probabilities_are_taken(tmp_path, monkeypatch):
    assert set(log_probs_with("-2.5", tmp_path, monkeypatch).together) == {-1, -2.5}


@pytest.mark.parametrize("odd", ["NaN", "-Infinity", "null"])
def test_a_server_whose_log_probability_is_not_finite_is_refused(tmp_path, monkeypatch, odd):
    with pytest.raises(ServerFailed, match="the stock server gave log probabilities that are not finite"):
        log_probs_with(odd, tmp_path, monkeypatch)


def test_the_cause_is_found_among_vllms_prefixes_and_harmless_tracebacks():
    def traceback(prefix, error):
        return [prefix + line for line in ("Traceback (most recent call last):", '  File "a.py"', "    f()", error)]

    core = "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-02 10:00:00 [core.py:9] "
    lines = [
        *traceback("(APIServer pid=5) WARNING 01-02 10:00:00 [a.py:1] ", "OSError: an optional library is missing"),
        *traceback(core, "torch.OutOfMemoryError: CUDA out of memory"),
        *traceback("(EngineCore pid=7) ", "torch.OutOfMemoryError: CUDA out of memory"),
        "(APIServer pid=5) INFO 01-02 10:00:01 [a.py:2] shutting down",
        *traceback("(APIServer pid=5) ", "RuntimeError: Engine core initialization failed"),
    ]
    assert cause_in_log("\n".join(lines)).splitlines() == [
        "  torch.OutOfMemoryError: CUDA out of memory",
        "  RuntimeError: Engine core initialization failed",
    ]
    assert cause_in_log("usage: vllm\nvllm: error: no such flag\n").endswith("  vllm: error: no such flag")


def test_the_cause_includes_what_a_compiled_operator_only_logs():
    log = (
        "[rank0]:[E0102 10:00:00.973240997 shim_common.cpp:523] Exception in aoti_torch: CUDA out of memory.\n"
        "frame #0: c10::Error::Error\n"
        'Traceback (most recent call last):\n  File "a.py"\nRuntimeError: API call failed\n'
    )
    assert cause_in_log(log) == "  Exception in aoti_torch: CUDA out of memory.\n  RuntimeError: API call failed"
