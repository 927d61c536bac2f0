"""Real engines pick the same tokens with and without the parts that surround the model, whatever their requests ask.

On a GPU the engines start at once. On a CPU, `extension/taping.py` stands in for CUDA graphs.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
from drafting import CONFIGS, checkpoint
from engines import HERE, ON_CPU, ON_GPU, assert_none_of_ours_compiled_late, run_engine
from reference import VOCABULARY
from test_log_probabilities import RINGS, Case, options_of, prompts_of

from tilestep.harness.serving.model import write_tokenizer

pytestmark = pytest.mark.timeout(1800)

BLOCK = 256  # The tokens of a block of this model's caches, on a CPU.
MODEL_PARTS = "conv,slots,moe,gdn,layer,draft,quant,router,rope,attention"
DRAWN = {"temperature": 0.7, "seed": 1}
# The step before which a request arrives, its prompt's length, its answer's, and its settings.
SCRIPT = [
    (0, BLOCK - 9, 14, {}),  # Alone, it decodes into its next block.
    (16, 9, 16, DRAWN),
    (20, 5, 7, {}),  # It joins, and leaves before the other.
    (36, 7, 8, {"temperature": 1, "seed": 2}),
    (46, 4, 22, {}),  # The others then come and go beside it.
    (48, 6, 5, {"logprobs": 3}),
    (54, 3, 5, {"frequency_penalty": 2.0, "repetition_penalty": 1.5}),
    (60, 8, 5, {**DRAWN, "top_k": 5, "top_p": 0.9}),
    *((72, 3 + index, 6 + 3 * index, {**DRAWN, "seed": index}) for index in range(3)),  # A graph pads three.
    (88, 5, 6, {**DRAWN, "top_p": 0.5}),
    (96, 5, 6, {"allowed_token_ids": [7, 8, 9]}),
]
if ON_GPU:  # Whatever the blocks' size, these decode through several.
    SCRIPT += [(104, 700, 900, {}), (500, 30, 700, DRAWN)]
REQUESTS = [
    {
        "arrives": step,
        "prompt": prompt,
        "sampling": {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "detokenize": False, **settings},
    }
    for (step, _, tokens, settings), prompt in zip(SCRIPT, prompts_of(*(each[1] for each in SCRIPT)), strict=True)
]
AFTER_RELOAD = [{**request, "arrives": 0} for request in REQUESTS[1:3]]
AFTER_RELOAD.append({**REQUESTS[2], "arrives": 20})  # Greedy and alone, it reads our copy of the head.
GRAMMAR = "(t4[0-9]+)+"
# A grammar, penalties and log probabilities, in one batch with a plain request that outlasts them.
TOGETHER = [
    {
        **REQUESTS[4 + index],
        "arrives": 0,
        "sampling": REQUESTS[4 + index]["sampling"] | {"max_tokens": 6 + 6 * (not index)},
    }
    for index in range(4)
]
TOGETHER[3]["sampling"] |= {"regex": GRAMMAR, "detokenize": True}


class Run(NamedTuple):
    parts: str = ""  # Beside those that run the model, which both sides have.
    ring: bool = False
    drafts: bool = False
    fault: str = ""

    def __str__(self):
        words = self.parts.replace(",", "-") or "without", "ring" * self.ring, "drafts" * self.drafts, self.fault
        return "-".join(filter(None, words))

    @property
    def without(self):
        return self._replace(parts="", fault="")


STEPS = [Run("step"), Run("step", ring=True), Run("step", drafts=True)]
STEPS += [Run("step", ring=True, drafts=True)] * (True in RINGS)
HEADS = [Run("head"), Run("head,step"), Run("head", drafts=True), Run("head,step", drafts=True)]
STALE = Run("step", fault="stale")


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    for seed in (0, 1):
        checkpoint(CONFIGS["multimodal"](), folder / f"seed-{seed}", "cpu", seed)
    write_tokenizer(folder / "tokenizer", VOCABULARY)

    def run_one(run):
        options = options_of(Case("multimodal", "all", speculates=run.drafts, ring=run.ring))
        options |= {"model": str(folder / "seed-0"), "worker_extension_cls": "taping.Taping"}
        options |= {"tokenizer": str(folder / "tokenizer"), "skip_tokenizer_init": False}
        if run.drafts:  # The usual rule, under which the target's logits decide every token.
            options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
        elif ON_GPU:
            options["compilation_config"] = {"cudagraph_capture_sizes": [1, 2, 4]}
        settings = {} if ON_GPU else {**ON_CPU, "VLLM_CACHE_ROOT": str(folder / "cache")}
        paths = settings.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(HERE / "extension")
        settings |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TAPE_FAULT": run.fault,
            "TILESTEP_VLLM": ",".join(filter(None, (MODEL_PARTS if ON_GPU else "gdn", run.parts))),
            "TILESTEP_VLLM_BACKEND": "triton" if ON_GPU else "torch",
        }
        stages = {"reloaded": {"weights": str(folder / "seed-1"), "requests": AFTER_RELOAD}}
        stages |= {
            "overwritten": {"call": "flip_the_head", "requests": AFTER_RELOAD},
            "together": {"requests": TOGETHER},
        }
        job = {"engine": options, "sampling": {}, "requests": REQUESTS, "stages": stages}
        return run_engine(folder / str(run), job, **settings)

    with ThreadPoolExecutor(8) as pool:
        start = cache(lambda run: pool.submit(run_one, run))
        for item in request.session.items if ON_GPU else ():
            if item.path == request.path and (run := item.callspec.params["run"]) != STALE:
                start(run), start(run.without)
        yield lambda run: start(run).result()


def assert_same_answers(results, run):
    for stage in ("answers", "reloaded", "overwritten"):
        assert results(run)[stage] == results(run.without)[stage], stage
    assert results(run)["reloaded"][0]["tokens"] != results(run)["answers"][1]["tokens"]
    assert results(run)["overwritten"][2] != results(run)["reloaded"][2]
    # A grammar compiles on another thread, so its request joins at any step, and a batch's size moves last bits.
    plain, logged, penalised, structured = results(run)["together"]
    assert re.fullmatch(GRAMMAR, structured["text"].replace(" ", "")) and len(structured["tokens"]) == 6
    assert all(
        max(step, key=lambda pair: pair[1])[1] == dict(step)[token]
        for token, step in zip(logged["tokens"], logged["steps"], strict=True)
    )
    assert len(set(penalised["tokens"])) == 6
    assert plain["tokens"][:2] == results(run.without)["together"][0]["tokens"][:2]


@pytest.mark.parametrize("run", STEPS, ids=str)
def test_steady_steps_are_replayed_and_give_vllms_tokens(results, run):
    counts = results(run)["counts"]
    inputs, samples = counts["step_inputs"], counts["step_samples"]
    print(inputs, samples)
    assert (counts["step_runners"]["served"], inputs["declined"], samples["declined"]) == (1, 0, 0), counts
    assert inputs["served"] > samples["served"] > 40  # Some steps' requests need vLLM's own sampler.
    assert (counts["step_drafts"]["served"], counts["step_drafts"]["declined"]) == (inputs["served"] * run.drafts, 0)
    assert_same_answers(results, run)
    assert_none_of_ours_compiled_late(results(run)["log"])


@pytest.mark.parametrize("run", HEADS, ids=str)
def test_the_screened_head_serves_greedy_and_top_k_steps_and_gives_vllms_tokens(results, run):
    counts = results(run)["counts"]
    print(counts["screened_logits"])
    assert counts["screened_heads"]["served"] == 1, counts
    assert counts["screened_logits"]["served"] > 10 and counts["screened_logits"]["declined"] > 10
    assert not any(counts[name]["declined"] for name in counts if name.startswith("step_"))
    assert_same_answers(results, run)
    assert_none_of_ours_compiled_late(results(run)["log"])


@pytest.mark.skipif(ON_GPU, reason="a stale table could send a GPU out of bounds")
@pytest.mark.parametrize("run", [STALE], ids=str)
def test_a_graph_that_reads_stale_buffers_is_noticed(results, run):
    """This shows that the script reaches what the graphs' keys are for."""
    result = results(run)
    assert result["counts"]["step_inputs"]["declined"] or result["answers"] != results(run.without)["answers"]
