"""Time a server that calibrates, as on a card that we have not measured, beside the shipped policy and stock.

It fails unless calibrating takes under 3 minutes and ends within 3% of the shipped policy's speed, a second start races
nothing, and a server with slow kernels planted is no slower than stock. Arguments after `--` go to every server.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/integrations/vllm/engine"))

from engines import ON_CPU, ON_GPU, plugin_server

from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.wave import send_wave

LOADS = ("1:64:64", "8:64:64", "32:64:64", "1:2000:1")
MOST_SECONDS, MARGIN = 180, 1.03
HIDDEN = {"TILESTEP_VLLM": "all", "PLANT_UNMEASURED": "1"}
SLOW = {**HIDDEN, "PLANT_SLOW": "fused_moe,moe_block,gated_delta_update,norm_linear"}
# Each group starts together, with its variables and its cache. The first race has the card to itself.
GROUPS = [
    {"stock": ({"TILESTEP_VLLM": ""}, "unused"), "shipped": ({"TILESTEP_VLLM": "all"}, "unused")},
    {"calibrated": (HIDDEN, "right")},
    {"again": (HIDDEN, "right"), "slow": (SLOW, "slow")},
]
ON_A_CARD = ["--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", "3000000000"]


def calibration_of(server) -> tuple[float, int]:
    """Its seconds, and the kinds of layer that it raced."""
    log = server.log.read_text(errors="replace")
    print(f"{server.side}:", *re.findall(r"tilestep(?:'s time|'s calibration| leaves| could) .*", log), sep="\n  ")
    found = re.search(r"calibration took (\S+) s: it raced (\d+) kinds", log)
    return (float(found[1]), int(found[2])) if found else (0.0, 0)


def milliseconds(server, load: Load, purpose: str) -> float:
    """The card's time for the median step or, with no card, the clock's for the whole load."""
    vocabulary = server.call("tilestep_describe")["vocabulary"]
    if not ON_GPU:
        start = time.perf_counter()
        send_wave(server, load, vocabulary, purpose)
        return (time.perf_counter() - start) * 1e3
    server.call("tilestep_start_profile")
    send_wave(server, load, vocabulary, purpose)
    return server.call("tilestep_stop_profile")["step_ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-35b", help="a preset or a config, for random weights")
    parser.add_argument("--format", default="fp8_block")
    parser.add_argument("--layers", type=int, default=8, help="five servers share the card")
    parser.add_argument("--load", action="append", type=Load.parse, help="as in serve-bench")
    parser.add_argument("--logs", type=Path, default=Path("calibration-logs"))
    own = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    options, flags = parser.parse_args(own), sys.argv[len(own) + 2 :]
    loads, servers = options.load or list(map(Load.parse, LOADS)), {}
    longest, requests = max(load.tokens for load in loads) + 16, max(load.concurrency for load in loads)
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        arguments = Model.find(options.model, options.layers, options.format).server_arguments(Path(scratch), longest)
        arguments += ["--max-model-len", str(longest), "--max-num-seqs", str(requests), *ON_A_CARD * ON_GPU, *flags]
        for group in GROUPS:
            for name, (variables, cache) in group.items():
                environment = {
                    **os.environ,
                    **({} if ON_GPU else ON_CPU),
                    **variables,
                    "TILESTEP_VLLM_CACHE": f"{scratch}/{cache}",
                }
                servers[name] = stack.enter_context(plugin_server(arguments, environment, options.logs / name, name))
            for name in group:
                print(f"{name} was ready after {servers[name].wait_until_ready():.0f} s", flush=True)
        (seconds, raced), (_, raced_again), _ = (
            calibration_of(servers[name]) for name in ("calibrated", "again", "slow")
        )
        claims = {
            f"calibrating took {seconds:.0f} s for {raced} kinds of layer": raced and seconds < MOST_SECONDS,
            f"the second start raced {raced_again} kinds": not raced_again,
        }
        for load in loads:
            turns = [{name: milliseconds(each, load, str(turn)) for name, each in servers.items()} for turn in range(3)]
            times = {name: statistics.median(turn[name] for turn in turns) for name in servers}
            print(f"{load.describe()}:", ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items()), flush=True)
            for name, mark in (("calibrated", "shipped"), ("slow", "stock")):
                ratio = times[name] / times[mark]
                claims[f"{load.describe()}: {name} takes {ratio:.3f} times as long as {mark}"] = ratio <= MARGIN
    print(*(f"{'holds' if holds else 'FAILS'}: {claim}" for claim, holds in claims.items()), sep="\n")
    sys.exit(not all(claims.values()))


if __name__ == "__main__":
    main()
