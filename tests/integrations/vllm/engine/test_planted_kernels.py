"""Real engines whose plugin has right kernels or wrong ones, beside stock. On a GPU they all start at once."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
from drafting import CONFIGS, checkpoint
from engines import BLOCKS, HERE, LAYERS, ON_CPU, ON_GPU, assert_served, run_engine
from reference import LIMIT, SAMPLING, distance
from test_log_probabilities import KINDS, Case, options_of, prompts_of

pytestmark = pytest.mark.timeout(1800)

PROMPTS = prompts_of(*range(9, 200, 12)) if ON_GPU else prompts_of(70, 9, 33)
TITLES = {
    "fused_moe": "the experts",
    "moe_block": "the whole blocks",
    "gated_delta_update": "the delta rule",
    "norm_linear": "the norms and projections",
    "causal_conv1d_update": "the conv",
}


class Run(NamedTuple):
    format: str = "bf16"
    wrong: tuple[str, ...] = ()
    plugin: bool = True
    dummy: bool = False
    drafts: bool = False

    def __str__(self):
        words = "stock" * (not self.plugin), "dummy" * self.dummy, "drafts" * self.drafts
        return "-".join(filter(None, (self.format, *words, *self.wrong)))

    @property
    def stock(self):
        return Run(self.format, plugin=False)


# On a CPU, vLLM has no kernel for quantised experts that it could take back.
FORMATS = list(KINDS) if ON_GPU else ["bf16"]
RIGHT = [Run(format, dummy=dummy, drafts=not dummy) for format in FORMATS for dummy in (False, True)]
ALL_WRONG = [
    Run(format, ("fused_moe", "gated_delta_update", "norm_linear", "causal_conv1d_update")) for format in FORMATS
]
SOME_WRONG = Run(wrong=("moe_block", "norm_linear"))


def each(*runs):
    return pytest.mark.parametrize("run", runs, ids=str)


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Gives a run's result, with its distance from transformers."""
    folder = tmp_path_factory.mktemp("engines")

    @cache
    def reference(format):
        return checkpoint(CONFIGS["qwen3.5"](), folder / format, "cpu", kind=KINDS[format])

    @cache
    def start(run):
        reference(run.format)
        options = options_of(Case("qwen3.5", "all", format=run.format, speculates=run.drafts))
        options |= {"model": str(folder / run.format), "enable_prefix_caching": False}
        options |= {"worker_extension_cls": "planting.Planting", "load_format": "dummy" if run.dummy else "auto"}
        settings = {} if ON_GPU else {**ON_CPU, "VLLM_CACHE_ROOT": str(folder / "cache")}
        paths = settings.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(HERE / "extension")
        settings |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PLANT_WRONG": ",".join(run.wrong)}
        if run.plugin:
            settings |= {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton" if ON_GPU else "torch"}
        job = {"engine": options, "sampling": SAMPLING, "waves": [PROMPTS]}
        return pool.submit(run_engine, folder / f"engine-{run}", job, **settings)

    @cache
    def result(run):
        done = start(run).result()
        print(f"{run}:", *re.findall(r"tilestep(?:'s self-check|'s code| leaves) .*", done["log"]), sep="\n  ")
        return done | {"distance": None if run.dummy else distance(reference(run.format), PROMPTS, done["answers"])}

    with ThreadPoolExecutor(16) as pool:
        for item in request.session.items:
            if ON_GPU and item.path == request.path:
                start(run := item.callspec.params["run"])
                start(run.stock if run.wrong else run)
        yield result


def left_to_vllm(result):
    """What the warnings name, if they give figures."""
    figures = r"the self-check failed: .* differ from vLLM by \d+\.\d\d% and \d+\.\d\d% in a decode step"
    return set(re.findall(rf"WARNING .* tilestep leaves ([a-z ]+) \(.*\) to vLLM: {figures}", result["log"]))


@each(*RIGHT)
def test_right_kernels_pass_and_serve_every_layer(engines, run):
    ours = engines(run)
    passed = set(re.findall(r"self-check passed for ([a-z ]+) \(", ours["log"]))
    assert passed == set(TITLES.values()) - {"the conv"}  # With `gdn`, no layer calls it.
    assert "could not compare" not in ours["log"] and "its PyTorch code" not in ours["log"]
    assert re.search(r"tilestep's self-check took \d+\.\d s", ours["log"])
    assert_served(ours, (*BLOCKS, *LAYERS, "gdn_layers", "gdn_prefill"))
    assert not [name for name, count in ours["counts"].items() if count["declined"]], ours["counts"]


@each(*ALL_WRONG)
def test_wrong_kernels_are_left_to_vllm_which_gives_stocks_log_probabilities(engines, run):
    ours, stock = engines(run), engines(run.stock)
    assert left_to_vllm(ours) == {TITLES[name] for name in run.wrong}
    for part, layers in {"moe": 4, "gdn": 3, "layer": 4, "conv": 3}.items():
        assert f"  {part}: 0 of {layers} layers" in ours["log"]
    assert "4 layers left to vLLM: the self-check failed" in ours["log"]
    served = {name for name, count in ours["counts"].items() if count["served"]}
    assert served - {"gdn_metadata"} == {"slot_layers", "compute_slot_mappings"}
    print(f"{run}: off by {ours['distance']:.4f}, and stock by {stock['distance']:.4f}")
    # On a GPU, two stock engines need not agree to the bit.
    assert ours["distance"] <= LIMIT * stock["distance"] if ON_GPU else ours["answers"] == stock["answers"]


@each(SOME_WRONG)
def test_the_kinds_that_pass_are_still_served(engines, run):
    ours, stock = engines(run), engines(run.stock)
    assert left_to_vllm(ours) == {TITLES[name] for name in run.wrong}
    assert "  moe: 4 of 4 layers, 0 of 4 whole blocks" in ours["log"] and "  layer: 0 of 4 layers" in ours["log"]
    assert_served(ours, ("moe_layers", "fused_moe", "gdn_layers", "gdn_decode"))
    print(f"{run}: off by {ours['distance']:.4f}, and stock by {stock['distance']:.4f}")
    assert ours["distance"] <= LIMIT * stock["distance"]
