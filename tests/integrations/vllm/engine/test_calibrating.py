"""Real engines that calibrate. No verdict here rests on a close race: a kernel is planted, or the cache is edited."""

import json
import re

import pytest
from drafting import CONFIGS, checkpoint
from engines import ON_GPU, run_engine
from reference import distance
from test_log_probabilities import NOISE
from test_planted_kernels import PROMPTS, Run, job_for

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts an engine whose cache all share, and holds its log probabilities to transformers'."""
    folder = tmp_path_factory.mktemp("engines")
    model, (job, settings) = checkpoint(CONFIGS["qwen3.5"](), folder / "bf16", "cpu"), job_for(folder, Run())
    job["engine"]["max_num_batched_tokens"] = 128
    job["waves"] = [PROMPTS[:1], PROMPTS[1:]]  # The first decodes alone.
    # This model is too small to be served unasked, and what is served on request is calibrated only on request.
    settings |= {"TILESTEP_VLLM_CALIBRATE": "1", "TILESTEP_VLLM_CACHE": str(folder / "timings")}

    def start(name, **changes):
        result = run_engine(folder / name, job, **settings, **changes)
        print(
            f"{name}:", *re.findall(r"tilestep(?:'s time|'s calibration| leaves| could) .*", result["log"]), sep="\n  "
        )
        assert "could not race" not in result["log"]
        assert distance(model, PROMPTS, result["answers"]) < NOISE["bf16"]
        raced, cached = re.search(r"it raced (\d+) kinds of layer, and found (\d+)", result["log"]).groups()
        return result | {"raced": int(raced), "cached": int(cached)}

    start.files = lambda: list((folder / "timings" / "calibration").iterdir())
    return start


@pytest.fixture(scope="module")
def first(start):
    return start("first", PLANT_SLOW="moe_block,norm_linear")


def layers_of(result):
    return {name: count for name, count in result["counts"].items() if name.endswith(("_layers", "_blocks"))}


def test_a_slow_kernel_is_left_to_vllm_and_a_second_start_races_nothing(start, first):
    assert (
        first["raced"] == len(start.files()) > 0 and first["cached"] == 0 and "Calibrating the experts" in first["log"]
    )
    assert not any(first["counts"][name]["served"] for name in ("moe_block", "norm_linear", "decoder_layers"))
    assert "layers left to vLLM: on this card, our code takes" in first["log"]
    second = start("second")
    assert (second["raced"], second["cached"]) == (0, first["raced"]) and "Calibrating" not in second["log"]
    assert layers_of(second) == layers_of(first)


def test_the_two_sides_share_the_layers_by_the_size_of_the_step(start, first):
    def edit():
        """We win for a single token, or in the smallest graph, and narrowly lose at every other size."""
        for file in start.files():
            content = json.loads(file.read_text())
            for place, lap in enumerate(content["timings"]["laps"]):
                lap.update(ours=1.01 if place else 0.1, theirs=1)
            file.write_text(json.dumps(content))

    # A layer that went back with its experts or its delta rule has yet to be raced, which takes one more start.
    for name in ("shared", "shared again"):
        edit()
        if not (result := start(name))["raced"]:
            break
    assert not any(count["declined"] for count in layers_of(result).values())
    # On a CPU, the experts and the delta rule cannot be shared.
    shared = ["moe_block", *["gdn_decode"] * ON_GPU]
    assert all(result["counts"][name]["served"] and result["counts"][name]["declined"] for name in shared)
    assert not ON_GPU or result["counts"]["fused_moe"]["declined"]
