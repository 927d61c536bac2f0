"""`tilestep counts`, with small processes in the place of an engine's workers."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from shell import tilestep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="vLLM serves on Linux")

WORKER = """
import logging, sys
from tilestep.integrations.common.counts_socket import publish
from tilestep.integrations.common.tally import Tally
tally = Tally("an engine")
publish("worker 0", tally.snapshot, logging.getLogger())
while True:
    tally.serve("moe_layers"), tally.hand_back("gdn_layers", "[red]a :100: reason")
    print(flush=True), input()
"""


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too deep for a socket's path.
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def started(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    worker = subprocess.Popen([sys.executable, "-c", WORKER], env={**os.environ, "TMPDIR": str(folder)}, **pipes)
    assert worker.stdout.readline() == b"\n"
    return worker


def test_a_running_workers_counts_are_shown_as_they_now_are_and_a_dead_one_is_cleared_away(folder):
    with started(folder) as worker:
        assert [each.stat().st_mode & 0o077 for each in folder.glob("tilestep-*")] == [0]
        code, text = tilestep("counts")
        assert code == 0 and f"worker 0 (process {worker.pid})" in text and "[red]a :100: reason" in text
        os.write(worker.stdin.fileno(), b"\n"), worker.stdout.readline()
        (shown,) = json.loads(tilestep("counts", "--json")[1])
        assert shown["counts"]["moe_layers"] == {"served": 2, "declined": 0, "reasons": {}}
        worker.kill()
    code, text = tilestep("counts")
    assert code == 2 and "no worker with the plugin is running" in text and not list(folder.glob("tilestep-*"))


def test_a_worker_that_cannot_listen_warns_and_goes_on(folder):
    (deep := folder / ("long" * 30)).mkdir()
    with started(deep) as worker:
        assert b"will not see this worker" in worker.stderr.readline()
        worker.kill()
