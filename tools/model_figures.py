"""Take the table of docs/models.md: each model and format in vLLM, with `TILESTEP_VLLM=all` and without.

As many servers as fit the card start together, and are then timed one at a time. The next ones import meanwhile, so
trust the card's busy time and not the wall clock. Each run's results go to FOLDER/NAME.json, beside its servers' logs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from card_turns import VARIABLE

from tilestep.harness.models.presets import PRESETS
from tilestep.harness.results.serving_file import PLUGIN, SIDES, ServingRun

TOOLS = Path(__file__).parent
REQUESTS, PROMPTS = (1, 4, 16, 32, 64, 128, 256), (512, 8000)
GRAPHS = (*REQUESTS, 512)
SPARE_GB = 5  # A server's context, activations, graphs and copies of the head.


class Run(NamedTuple):
    model: str
    format: str
    layer_gb: float
    copies_gb: float = 0  # What the plugin adds to a layer.
    requests: int = 256  # The most at once.
    ranks: int = 1
    drafts: int = 0

    def cache_gb(self, layers: int) -> float:
        """A request takes one page in each layer, which holds a state and its ring. A prompt of 8,000 takes ten."""
        value_heads = PRESETS[self.model].config["linear_num_value_heads"] / self.ranks
        return (self.requests * (2 if self.drafts else 1) + 10) * layers * value_heads * 85e-6

    def gb(self, layers: int, side: str) -> float:
        config = PRESETS[self.model].config
        tables = 4e-9 * config["vocab_size"] * config["hidden_size"] / self.ranks
        weights = (layers + bool(self.drafts)) * (self.layer_gb + self.copies_gb * (side == PLUGIN))
        return tables + weights + self.cache_gb(layers) + SPARE_GB

    def arguments(self, layers: int) -> list[str]:
        loads = [f"{count}:64:{48 if self.drafts else 24}:{count}" for count in REQUESTS if count <= self.requests]
        loads += [f"1:{tokens}:1:1" for tokens in PROMPTS]
        options = {"format": self.format, "layers": layers, "rank-of": self.ranks, "drafts": self.drafts, "repeats": 1}
        flags = {
            "max-num-seqs": self.requests,
            "kv-cache-memory-bytes": int(self.cache_gb(layers) * 1e9),
            "gpu-memory-utilization": 0.02,
            "kernel-config": json.dumps({"enable_flashinfer_autotune": False, "enable_jit_warmup": False}),
        }
        return [
            *(self.model, *(f"--{name}={value}" for name, value in options.items() if value)),
            *(f"--load={load}" for load in loads),
            *("--", "--use-replayssm", *(f"--{name}={value}" for name, value in flags.items())),
            *("--cudagraph-capture-sizes", *map(str, GRAPHS)),
        ]


RUNS = {
    "27b-fp8": Run("qwen3.5-27b", "fp8_block", 0.39, requests=128),
    "27b-fp8-drafts": Run("qwen3.5-27b", "fp8_block", 0.39, requests=32, drafts=3),
    "27b-int4": Run("qwen3.5-27b", "all_int4", 0.2, 0.2, requests=128),
    "27b-int4-drafts": Run("qwen3.5-27b", "all_int4", 0.2, 0.2, requests=32, drafts=3),
    "27b-nvfp4": Run("qwen3.5-27b", "all_nvfp4", 0.22, 0.22, requests=128),
    "27b-bf16": Run("qwen3.5-27b", "bf16", 0.77, requests=64),
    "397b-fp8-rank-of-8": Run("qwen3.5-397b", "fp8_block", 0.83, ranks=8),
    "122b-fp8-rank-of-4": Run("qwen3.5-122b", "fp8_block", 0.64, ranks=4),
    "35b-int4": Run("qwen3.5-35b", "all_int4", 0.44, 0.02),
    "35b-nvfp4": Run("qwen3.5-35b", "all_nvfp4", 0.48, 0.02),
    "35b-mixed": Run("qwen3.5-35b", "mixed", 0.49),
    "qwen4-fp8": Run("qwen4-35b", "fp8_block", 0.87),
}


class Side:
    """One side of a run. It imports as soon as it is launched, and then waits for its turns."""

    def __init__(self, name: str, side: str, layers: int | None, folder: Path, scratch: Path) -> None:
        run, self.name = RUNS[name], f"{name}-{side}"
        layers = layers or PRESETS[run.model].config["num_hidden_layers"]
        self.gb, self.results = run.gb(layers, side), folder / f"{self.name}.json"
        self._turns, self._log = scratch / self.name, folder / f"{self.name}.log"
        own = [f"--side={side}", f"--json={self.results}", f"--logs={folder / name}"]
        self._command = [sys.executable, TOOLS / "card_turns.py", "serve-bench", *own, *run.arguments(layers)]

    def launch(self) -> None:
        self._turns.mkdir()
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(TOOLS))))
        added = {VARIABLE: str(self._turns), "PYTHONPATH": path, "VLLM_ENGINE_READY_TIMEOUT_S": "1800"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, env=os.environ | added, stdout=log, stderr=log)

    def allow(self, turn: str) -> None:
        (self._turns / turn).touch()

    def wait_until(self, state: str) -> None:
        while self.process.poll() is None and not (self._turns / state).exists():
            time.sleep(0.1)
        print(time.strftime("%X"), self.name, state if (self._turns / state).exists() else "failed", flush=True)


def in_rounds(sides: list[Side], gb: float) -> list[list[Side]]:
    """Each side joins the first round that has room for it."""
    rounds: list[list[Side]] = []
    for side in sides:
        if (roomy := next((own for own in rounds if sum(each.gb for each in own) + side.gb <= gb), None)) is None:
            rounds.append(roomy := [])
        roomy.append(side)
    return rounds


def take_turns(rounds: list[list[Side]]) -> None:
    for side in rounds[0]:
        side.launch()
    for sides, following in zip(rounds, [*rounds[1:], []], strict=True):
        for side in sides:
            side.allow("start")
        for side in following:
            side.launch()
        for side in sides:
            side.wait_until("warm")
        for side in sides:
            side.allow("time")
            side.wait_until("timed")
        for side in sides:
            side.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=RUNS, metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--gb", type=float, required=True, help="the card's memory: 150 for an H200, 85 for an H100")
    parser.add_argument("--layers", type=int, help="keep only so many of each model")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            name: [Side(name, side, options.layers, options.folder, Path(scratch)) for side in SIDES]
            for name in options.runs
        }
        take_turns(in_rounds([side for sides in runs.values() for side in sides], options.gb))
    failed = [side.name for sides in runs.values() for side in sides if side.process.returncode]
    for name, sides in runs.items():
        if not any(side.name in failed for side in sides):
            run = ServingRun.merged([side.results for side in sides])
            run.write(options.folder / f"{name}.json")
            failed += [f"{name}, whose log probabilities disagree"] * (run.verdict.kind == "disagree")
    sys.exit(f"these failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
