"""Prove and time everything that takes several ranks, on this host's GPUs or else on its CPU.

Every step runs, whatever became of those before it. Each keeps its log and its figures in the output folder.
"""

import argparse
import importlib.util
import json
import os
import runpy
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
STEPS = ("check", "bench", "protocol", "layers", "engines", "serve-tp", "serve-ep")
NEEDED = ("tilestep", "vllm", "pytest", "pytest_timeout", "hypothesis")
GPU_MODEL = ["qwen3.5-35b", "--format", "fp8_block"]
GPU_MODEL_SHARDS = 4  # More would cut its shared expert's FP8 blocks, which vLLM refuses.
# What a CPU can serve in minutes.
CPU_MODEL = {
    "model_type": "qwen3_moe", "vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
}  # fmt: skip
CPU_LOAD = ["--load", "2:16:3:2", "--repeats", "1"]
CPU_SERVER = ["--enforce-eager", "--max-num-seqs=8", "--max-num-batched-tokens=256"]


@dataclass(frozen=True)
class Step:
    arguments: list[str]  # Those of `python -m`.
    environment: dict[str, str] = field(default_factory=dict)


def serving_steps(ranks: int, on_gpus: bool, model: str | None, folder: Path) -> dict[str, Step]:
    """`serve-bench` under tensor parallelism, and under data and expert parallelism with our exchange."""
    shards, environment, server = ranks, {}, ["--max-num-seqs=64"]
    if model:
        for_tp = for_ep = shlex.split(model)
    elif on_gpus:
        for_tp = for_ep = GPU_MODEL
        shards = min(ranks, GPU_MODEL_SHARDS)
    else:
        (folder / "config.json").write_text(json.dumps(CPU_MODEL))
        # On a CPU, stock has a kernel only for float experts, and our fused exchange takes only 8-bit ones.
        for_tp, for_ep = ([str(folder / "config.json"), *CPU_LOAD, "--format", name] for name in ("bf16", "int8"))
    if not on_gpus:
        environment = runpy.run_path(str(ROOT / "tests/integrations/vllm/engine" / "engines.py"))["ON_CPU_RANKS"]
        environment, server = {**environment, "TILESTEP_VLLM_BACKEND": "torch"}, CPU_SERVER
        for_ep = [*for_ep, "--side", "plugin"]  # Nor has stock an all-to-all there.

    def serve(name: str, options: list[str], parallel: list[str], fused: str) -> Step:
        kept = ["--json", str(folder / f"{name}.json"), "--logs", str(folder / name)]
        command = ["tilestep", "serve-bench", *options, *kept, "--", *server, *parallel]
        return Step(command, {**environment, "TILESTEP_FUSED_MC2": fused})

    return {
        "serve-tp": serve("serve-tp", for_tp, [f"--tensor-parallel-size={shards}"], "0"),
        "serve-ep": serve("serve-ep", for_ep, [f"--data-parallel-size={ranks}", "--enable-expert-parallel"], "2"),
    }


def plan(ranks: int, on_gpus: bool, model: str | None, folder: Path) -> dict[str, Step]:
    pytest, where = ["pytest", "-q", "-rs"], ["--ranks", str(ranks), "--device", "cuda" if on_gpus else "cpu"]
    timing = ["--json", str(folder / "bench.json"), *([] if on_gpus else ["--quick"])]
    return {
        "check": Step(["tilestep", "check", *where]),
        "bench": Step(["tilestep", "bench", "moe", *where, *timing]),
        "protocol": Step([*pytest, "tests/moe/parallel", "-m", "gpu" if on_gpus else "not gpu and not interpreter"]),
        "layers": Step([*pytest, "tests/integrations/vllm/adapters/moe/test_expert_parallel.py"]),
        "engines": Step([*pytest, "-s", "tests/integrations/vllm/engine/test_two_ranks.py"]),
        **serving_steps(ranks, on_gpus, model, folder),
    }


def run(step: Step, log: Path) -> bool:
    """Whether it passed. Its output is shown as it comes."""
    command, environment = [sys.executable, "-u", "-m", *step.arguments], {**os.environ, **step.environment}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with log.open("wb", buffering=0) as kept, subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as child:
        while output := os.read(child.stdout.fileno(), 4096):
            kept.write(output)
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return child.returncode == 0


def read_arguments(cards: int) -> argparse.Namespace:
    most = 2 ** (max(cards, 2).bit_length() - 1)  # A model's heads and experts divide by a power of two.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"some of {', '.join(STEPS)}; the default is all")
    parser.add_argument("--ranks", type=int, default=most, help=f"the default is {most}")
    parser.add_argument("--model", help='the model and options of serve-bench, such as "FOLDER --load chat"')
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "ranks", help="the default is build/ranks")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; expected some of {', '.join(STEPS)}")
    if cards == 1:
        parser.error("this needs two GPUs or more, and there is one; `make test` runs several processes on it")
    if arguments.ranks < 2 or 0 < cards < arguments.ranks:
        parser.error(f"--ranks is {arguments.ranks}; expected {f'2 to {cards}, one a GPU' if cards else '2 or more'}")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; beside vLLM, run: pip install -e '.[dev]'")
    return arguments


def main() -> int:
    cards = torch.cuda.device_count()
    arguments = read_arguments(cards)
    folder = arguments.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    steps, outcomes = plan(arguments.ranks, cards > 0, arguments.model, folder), {}
    for name in arguments.steps or STEPS:
        print(f"\n== {name}: python -m {shlex.join(steps[name].arguments)}", flush=True)
        start = time.monotonic()
        outcomes[name] = run(steps[name], folder / f"{name}.log"), time.monotonic() - start
    print(f"\nOn {arguments.ranks} {'GPUs' if cards else 'CPU ranks'}, with the logs and figures in {folder}:")
    for name, (passed, seconds) in outcomes.items():
        print(f"  {name:9} {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return 0 if all(passed for passed, _ in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
