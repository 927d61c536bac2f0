"""Real engines with chunked prefill and the radix cache, with and without the plugin, against transformers in fp32.

On a GPU they use CUDA graphs. Without one, `no_card` stands in for SGLang's compiled matmuls,
our operators run in PyTorch, and a fixed limit takes the place of stock, whose interpreted kernels are slow.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from reference import LIMIT, NEW_TOKENS, VOCABULARY, distance
from sglang_models import FLAGS, ON_GPU, checkpoint, environment

pytestmark = pytest.mark.timeout(1800)


class Case(NamedTuple):
    model: str
    format: str = "bf16"
    drafts: int = 0
    ranks: int = 1
    parts: str = "all"  # With none, it is stock.

    def __str__(self):
        words = self.model, self.format, "drafts" * bool(self.drafts), "ranks" * (self.ranks > 1), self.parts or "stock"
        return "-".join(filter(None, words))


KINDS = {"bf16": "bf16", "fp8": "fp8 by block", "int4": "compressed int4"}
CASES = [Case("qwen3.5", "fp8"), Case("qwen3-next")]
if ON_GPU:
    CASES += [Case("qwen3.5"), Case("qwen3-next", "fp8"), Case("qwen3.5", "int4"), Case("dense")]
    CASES += [Case("qwen3.5", format, drafts=2) for format in ("bf16", "fp8")]
else:
    CASES += [Case("qwen3.5", ranks=2), pytest.param(Case("qwen3.5", drafts=2), marks=pytest.mark.slow)]
# On a CPU, SGLang's own layers are off by 0.0017 in fp16 and by 0.072 in FP8. A lost state adds over 0.2.
NOISE = {"bf16": 0.005, "fp8": LIMIT * 0.072}
# The answer to the prompt of 50 tokens passes 64, where a decode step leaves a state in the cache.
LENGTHS = (900, 1, 2, 37, 700, 64, 5, 130, 385, 50, 250, 17) if ON_GPU else (50, 1, 200)
ENGINE = {**FLAGS, "chunked_prefill_size": 384 if ON_GPU else 128, "mamba_track_interval": 64, "log_level": "info"}
ON_A_CARD = {
    "cuda_graph_bs_decode": [1, 4, 8],  # Most steps then have padding.
    "cuda_graph_bs_prefill": [16, 64, 128, 384],
    "disable_flashinfer_autotune": True,
    "decode_log_interval": 4,
}
DRAFTS = {"speculative_algorithm": "NEXTN", "speculative_eagle_topk": 1}
if not ON_GPU:  # A drafter does not take PyTorch's attention, and the interpreter runs Triton's for minutes.
    DRAFTS |= {"attention_backend": "triton", "disable_cuda_graph": True}
STAGES = ("first", "branches", "turns")


def flags_of(case):
    flags = {**ENGINE, **(ON_A_CARD if ON_GPU else {}), "tp_size": case.ranks}
    if case.drafts:
        return flags | DRAFTS | {"speculative_num_steps": case.drafts, "speculative_num_draft_tokens": case.drafts + 1}
    return flags | {"enable_mixed_chunk": case.model == "qwen3-next"}


def run_engine(case, model, folder):
    folder.mkdir()
    draw = random.Random(0)
    prompts = [[draw.randrange(VOCABULARY) for _ in range(length)] for length in LENGTHS]
    job, result, log = (folder / name for name in ("job.json", "result.json", "log"))
    flags = {**flags_of(case), "model_path": str(model)}
    job.write_text(json.dumps({"flags": flags, "prompts": prompts, "new_tokens": NEW_TOKENS}))
    settings = {"TILESTEP_SGLANG": case.parts, "TILESTEP_SGLANG_BACKEND": "triton" if ON_GPU else "torch"}
    with tempfile.TemporaryDirectory() as sockets, log.open("w") as output:  # It sees only its own counts there.
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("sglang_driver.py"), job, result], check=False, timeout=1500,
            env={**os.environ, **environment(folder), **settings, "TMPDIR": sockets}, stdout=output, stderr=output,
        )  # fmt: skip
    assert result.exists(), f"status {done.returncode}; {log} ends with:\n{log.read_text()[-6000:]}"
    return {**json.loads(result.read_text()), "log": log.read_text()}


class Engines:
    """Each checkpoint is made once, and each engine runs once."""

    def __init__(self, folder, pool):
        self.folder, self.pool = folder, pool
        self.reference, self.start = cache(self._reference), cache(self._start)

    def _reference(self, model, format):
        return checkpoint(self.folder / f"{model}-{format}", model, KINDS[format])

    def _start(self, case):
        self.reference(case.model, case.format)
        return self.pool.submit(run_engine, case, self.folder / f"{case.model}-{case.format}", self.folder / str(case))

    def error(self, case, stage):
        answers = self.start(case).result()[stage]
        error = distance(self.reference(case.model, case.format), [each["prompt"] for each in answers], answers)
        print(f"{case}, {stage}: off by {error:.4f}")
        return error


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    with ThreadPoolExecutor(8) as pool:
        engines = Engines(tmp_path_factory.mktemp("engines"), pool)
        for item in request.session.items if ON_GPU else ():  # On a GPU, all that are needed start at once.
            if item.path == request.path:
                engines.start(case := item.callspec.params["case"])
                engines.start(case._replace(parts=""))
        yield engines


each_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.mark.parametrize("stage", STAGES)
@each_case
def test_the_plugin_is_as_close_to_transformers_as_stock(engines, case, stage):
    limit = LIMIT * engines.error(case._replace(parts=""), stage) if ON_GPU else NOISE[case.format]
    assert limit < 0.15, "stock itself is far off, so the comparison says nothing"
    assert engines.error(case, stage) <= limit


@each_case
def test_prefills_and_decode_steps_both_left_states_that_were_used(engines, case):
    result = engines.start(case).result()
    assert max(answer["cached"] for answer in result["branches"]) >= 128
    if not case.drafts:  # With drafts, SGLang's own verify steps leave those.
        assert result["turns"][LENGTHS.index(50)]["cached"] == 64


@each_case
def test_every_layer_and_call_was_served(engines, case):
    result = engines.start(case).result()
    served = {"gdn_layers", "gdn_prefill", "gdn_checkpoints", "gdn_decode"}
    served |= {"moe_layers", "moe_blocks", "moe_block"} if case.model != "dense" else set()
    served |= {"decoder_layers", "layer_projections", "norm_linear"} if case.ranks == 1 else set()
    declined = {"gdn_speculative"} if case.drafts else {"decoder_layers"} if case.ranks > 1 else set()
    assert len(result["counts"]) == case.ranks
    for counts in result["counts"]:
        assert {name for name, count in counts.items() if count["served"]} >= served, counts
        assert {name for name, count in counts.items() if count["declined"]} == declined, counts
    assert "gdn: 3 of 3 layers" in result["log"]


@pytest.mark.gpu
@each_case
def test_both_engines_replayed_graphs_for_prefills_and_for_decode_steps(engines, case):
    for side in (case, case._replace(parts="")):
        lines = [line for line in engines.start(side).result()["log"].splitlines() if "cuda graph: True" in line]
        assert any("Prefill batch" in line for line in lines)
        assert any("Decode batch" in line for line in lines)
