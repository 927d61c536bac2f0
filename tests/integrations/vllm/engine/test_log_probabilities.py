"""Real engines with chunked prefill, prefix caching and MTP, with and without the plugin, against transformers in fp32.

On a GPU they use graphs, and all that the selected tests need start at once. On a CPU they take turns, with fewer
prompts and our operators in PyTorch, and a fixed limit stands in for stock, which is very slow there with drafts.
"""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, product
from statistics import mean
from typing import NamedTuple

import pytest
import torch
from drafting import CONFIGS, SPECULATION, checkpoint
from engines import (
    BLOCKS,
    DELTA_RULE,
    LAYERS,
    ON_CPU,
    ON_GPU,
    assert_none_of_ours_compiled_late,
    assert_served,
    run_engine,
)
from reference import LIMIT, SAMPLING, VOCABULARY, distance, waves

from tilestep.integrations.vllm.releases import spellings

pytestmark = pytest.mark.timeout(1800)


class Case(NamedTuple):
    model: str
    parts: str = ""  # With none, it is stock.
    sleeps: bool = False
    format: str = "bf16"
    speculates: bool = True
    ring: bool = False  # With --use-replayssm.

    def __str__(self):
        words = self.model, self.format, self.parts or "stock", "sleeping" * self.sleeps, "drafts" * self.drafts
        return "-".join(filter(None, (*words, "ring" * self.ring)))

    @property
    def caches(self):
        """On a CPU, prefix caching and drafts are slow, so only the engines that have our delta rule use them."""
        return ON_GPU or self.parts.startswith(("all", "gdn"))

    @property
    def drafts(self):
        return self.speculates and self.caches and self.model != "dense"

    @property
    def reloads(self):
        return self.format == "bf16" and (ON_GPU or self.parts in ("all", "moe"))

    @property
    def stock(self):
        return self._replace(parts="", sleeps=False)

    @property
    def sides(self):
        return (self.stock, self) if ON_GPU else (self,)


WHOLE = [Case(model, "all") for model in CONFIGS]
KINDS = {"bf16": "bf16", "fp8": "fp8 by block", "int4": "compressed int4"}
WHOLE += [Case("qwen3.5", "all", False, *pair) for pair in list(product(KINDS, (True, False)))[1:]]
RINGS = (False, True) if spellings()["ring_cursors"] else (False,)  # vLLM 0.35 has no ring for drafts.
WHOLE += [Case("qwen3.5", "all", speculates=speculates, ring=True) for speculates in RINGS]
WHOLE.append(Case("multimodal", "all", format="fp8", speculates=False))
ROBBED = WHOLE[: 2 if ON_GPU else 1]
ALONE = [Case("qwen3.5", part) for part in ("conv", "slots", "moe", "gdn", "layer")]
if ON_GPU:  # Beside drafts, a GPU's prefill never calls the conv.
    ALONE.append(Case("dense", "conv"))
SLEEPER = Case("qwen3.5", "all", sleeps=True)

# Stock vLLM is off by 0.01 on these models, or 0.03 in FP8, and an engine that loses a state by over 0.2.
NOISE = {"bf16": 0.015, "int4": 0.015, "fp8": 0.04}
ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "mamba_ssm_cache_dtype": "float32",
}
ON_A_CARD = {
    "max_num_seqs": 8,
    "max_num_batched_tokens": 384,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 2**28,
    # Without 48, a prompt of 32 tokens would be padded beyond the `layer` part's small steps.
    "compilation_config": {"cudagraph_capture_sizes": [3, 6, 12, 24, 48, 96]},
    "kernel_config": {"moe_backend": "triton", "enable_flashinfer_autotune": False, "enable_jit_warmup": False},
}
WITHOUT_A_CARD = {
    "max_num_seqs": 3,
    "max_num_batched_tokens": 576,
    "distributed_executor_backend": "uni",
    "kernel_config": {"enable_jit_warmup": False},
}
COMPILED = "torch.compile took" if ON_GPU else "saved AOT compiled function"
MULTIMODAL = "Qwen3_5MoeForConditionalGeneration"
AS_ON_NVIDIA = {MULTIMODAL: f"vllm.models.qwen3_5.nvidia.model:{MULTIMODAL}"}


def prompts_of(*lengths):
    random = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(VOCABULARY, (length,), generator=random).tolist() for length in lengths]


# A wave ends before the next begins, so each of these prompts is a step of its own.
SHORT = [prompts_of(length) for length in (range(2, 33) if ON_GPU else (2, 32))]
if ON_GPU:
    MIXED = LATER = waves()
else:
    # The one-token prompt comes first. Beside drafts, vLLM 0.35 pads one with placeholders, and stock is far off too.
    FIRST = prompts_of(1, 530, 70)
    MIXED, LATER = [FIRST, [[*FIRST[1], 5, 6, 7]]], [prompts_of(70, 9)]
SEEDS = (0, 1)
DEEP_GEMM = os.environ.get("VLLM_USE_DEEP_GEMM") != "0"
# For each list of answers that an engine gives, its prompts and the seed of the weights that it then has.
STAGES = {
    "answers": (MIXED, 0),
    "short prompts": (SHORT, 0),
    "reloaded": (LATER, 1),
    "level 1": (MIXED, 0),
    "level 2": (LATER, 1),
    "lost conv": (LATER[:1], 0),
    "lost recurrent": (LATER[:1], 0),
}


def each(*cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def is_compiled(case):
    return case.model == "qwen3-next"


def options_of(case):
    options = ENGINE | (ON_A_CARD if ON_GPU else WITHOUT_A_CARD | {"enforce_eager": not is_compiled(case)})
    options["enable_prefix_caching"] = case.caches
    if ON_GPU and case.format != "bf16":  # Stock picks its own kernel for the experts.
        options["kernel_config"] = {**options["kernel_config"], "moe_backend": "auto"}
    if case.drafts:
        options["speculative_config"] = SPECULATION
    if case.ring:  # So short that every answer folds it several times.
        options |= {"use_replayssm": True, "replayssm_buffer_len": 4}
    if case.model == "multimodal":
        options["language_model_only"] = True  # Pictures would need a tokenizer, a processor and torchvision.
        if not ON_GPU:
            options["model_class_overrides"] = AS_ON_NVIDIA
    if case.sleeps:  # A reload leaves the drafter out.
        options |= {"enable_sleep_mode": True, "sleep_preserve_parameter_names": ["draft.*"]}
    return options


def served_by(case):
    decode = ["gdn_speculative"] if case.drafts else ["gdn_decode", *["gdn_metadata"] * ON_GPU]
    names = {
        "slots": ("compute_slot_mappings",),
        "moe": () if case.model == "dense" else BLOCKS,
        "gdn": (*DELTA_RULE, *decode),
        "layer": LAYERS,
        "draft": ("draft_heads", "shortlist_logits") * case.drafts,
    }
    if case.parts == "conv":  # With `gdn`, no layer calls it.
        return ("causal_conv1d_update",) if case.drafts else ("causal_conv1d_update", "causal_conv1d_fn")
    if ON_GPU and not is_compiled(case):  # A CPU has neither FlashAttention nor graphs.
        names["router"] = ("normed_blocks", "norm_moe_block") * (case.model != "dense")
        names["rope"] = ("rope_layers", "qk_norm_rope")
    if ON_GPU:
        names["quant"] = ("quant_layers", "fp8_inputs") * (case.format == "fp8" and DEEP_GEMM)
        names["attention"] = ("attention_layers", "decode_attention")
        names["step"] = ("step_runners", "step_inputs", *["step_drafts"] * case.drafts)
        if names["quant"] and names.get("router") and case.parts.startswith("all"):  # Each block then has its norm.
            names["moe"] = ("moe_layers", "moe_blocks")
    return sum(names.values(), ()) if case.parts.startswith("all") else names[case.parts]


class Engines:
    """Each checkpoint is made once, and each engine runs once."""

    def __init__(self, folder, pool):
        self.folder, self.pool = folder, pool
        self.reference, self.start, self.errors = map(cache, (self._reference, self._start, self._errors))

    def result(self, case):
        return self.start(case).result()

    def _path(self, model, format, seed):
        return self.folder / f"{model}-{format}-seed-{seed}"

    def _reference(self, model, format, seed):
        device = "cuda" if ON_GPU else "cpu"
        return checkpoint(CONFIGS[model](), self._path(model, format, seed), device, seed, KINDS[format])

    def prepare(self, case):
        for seed in SEEDS[: 1 + case.reloads]:
            self.reference(case.model, case.format, seed)

    def _start(self, case):
        self.prepare(case)
        first, second = (str(self._path(case.model, case.format, seed)) for seed in SEEDS)
        if case.sleeps:
            changes = {"level 1": {"sleep": 1}, "level 2": {"sleep": 2, "weights": second}}
        else:
            lost = {"lost conv": {"lose": 0}, "lost recurrent": {"lose": 1}} if case in ROBBED else {}
            changes = {"short prompts": {}, **lost, **({"reloaded": {"weights": second}} if case.reloads else {})}
        job = {
            "engine": {**options_of(case), "model": first},
            "card": str(self.folder / "card"),
            "sampling": SAMPLING,
            "waves": MIXED,
            "stages": {name: {**change, "waves": STAGES[name][0]} for name, change in changes.items()},
        }
        settings = {"TILESTEP_VLLM": case.parts, "TILESTEP_VLLM_BACKEND": "triton" if ON_GPU else "torch"}
        if not ON_GPU:
            settings |= {**ON_CPU, "VLLM_CACHE_ROOT": str(self.folder / "cache")}
        return self.pool.submit(run_engine, self.folder / str(case), job, **settings)

    def _errors(self, case, stage):
        """Each prompt's distance."""
        stage_waves, seed = STAGES[stage]
        pairs = zip(chain(*stage_waves), self.result(case)[stage], strict=True)
        return [distance(self.reference(case.model, case.format, seed), [prompt], [answer]) for prompt, answer in pairs]


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    with ThreadPoolExecutor(16) as pool:
        engines = Engines(tmp_path_factory.mktemp("engines"), pool)
        if ON_GPU:
            cases = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
            # Nothing else may take memory on the card while an engine sleeps, so the references are made first.
            for case in cases:
                engines.prepare(case)
            wait([engines.start(side) for case in cases for side in case.sides])
        yield engines


def limit_for(engines, case, stage):
    if not ON_GPU:
        return NOISE[case.format]
    stock = mean(engines.errors(case.stock, stage))
    print(f"{case.stock}, {stage}: off by {stock:.4f}")
    assert stock < 0.1, "stock itself is far off, so the comparison says nothing"
    return LIMIT * stock


def error_of(engines, case, stage):
    """The mean. One prompt can be twice as far off, in stock too, since rounding flips a near tie between experts."""
    errors = engines.errors(case, stage)
    print(f"{case}, {stage}: off by {mean(errors):.4f}, and the worst prompt by {max(errors):.4f}")
    return mean(errors)


@pytest.mark.parametrize("stage", ["answers", "short prompts", "reloaded"])
@each(*WHOLE, *ALONE)
def test_the_plugin_is_as_close_to_transformers_as_stock(engines, case, stage):
    if stage == "reloaded" and not case.reloads:
        pytest.skip("only bf16 is reloaded here, and on a CPU vLLM does not pack its own experts again")
    assert error_of(engines, case, stage) <= limit_for(engines, case, stage)


@each(*WHOLE, *ALONE)
def test_the_parts_that_were_asked_for_served_every_call(engines, case):
    ours = engines.result(case)
    assert_served(ours, served_by(case))
    declined = {name for name, count in ours["counts"].items() if count["declined"]}
    # Log probabilities need vLLM's own head. `served_by` has said which of the others this engine must serve.
    may_decline = {"normed_blocks", "rope_layers", "attention_layers", "step_runners"}
    assert declined <= {"screened_heads", "screened_logits", *may_decline}, declined


@pytest.mark.skipif(not ON_GPU, reason="vLLM has sleep mode only on a GPU")
@pytest.mark.parametrize(("stage", "stocks_stage"), [("level 1", "answers"), ("level 2", "reloaded")])
@each(SLEEPER)
def test_it_is_as_close_after_a_sleep(engines, case, stage, stocks_stage):
    assert error_of(engines, case, stage) <= limit_for(engines, case, stocks_stage)
    assert_served(engines.result(case), served_by(case))
    assert engines.result(case)["log"].count("CuMemAllocator: sleep freed") == 2


@pytest.mark.parametrize("state", ["conv", "recurrent"])
@each(*ROBBED)
def test_a_lost_state_would_fail_that_comparison(engines, case, state):
    assert error_of(engines, case, f"lost {state}") > limit_for(engines, case, "answers")


@each(*(case for case in (*WHOLE, *ALONE) if case.caches))
def test_the_engines_used_the_cache_the_compiler_and_every_accepted_count(engines, case):
    for side in case.sides:
        result = engines.result(side)
        cached = [answer["cached"] for answer in result["answers"]]
        print(f"{side}: tokens from the cache: {cached}")
        assert sum(map(bool, cached)) >= (2 if ON_GPU else 1)
        assert (COMPILED in result["log"]) == is_compiled(side)
        if case.drafts:
            drafts = result["metrics"]["vllm:spec_decode_num_drafts"]
            at_least_one, both = result["metrics"]["vllm:spec_decode_num_accepted_tokens_per_pos"]
            print(f"{side}: {drafts - at_least_one}, {at_least_one - both} and {both} steps kept 0, 1 and 2 drafts")
            assert drafts > at_least_one > both > 0


@pytest.mark.skipif(not ON_GPU, reason="vLLM captures graphs only on a GPU")
@each(*WHOLE, *ALONE, SLEEPER)
def test_both_engines_used_graphs(engines, case):
    for side in case.sides:
        assert "Graph capturing finished" in engines.result(side)["log"]


@pytest.mark.skipif(not ON_GPU, reason="our kernels are compiled only for a GPU")
@each(*WHOLE, SLEEPER)
def test_none_of_our_kernels_is_compiled_while_serving(engines, case):
    assert_none_of_ours_compiled_late(engines.result(case)["log"])
