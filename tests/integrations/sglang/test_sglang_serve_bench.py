"""`tilestep serve-bench --engine sglang` with two real servers, on a CPU."""

import json
import urllib.error
import urllib.request

import pytest
from sglang_models import ON_GPU, environment
from shell import tilestep

from tilestep.harness.models.presets import PRESETS
from tilestep.harness.results.serving_file import ServingRun
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.sglang.server import SglangDriver

SIZES = {
    "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 128,
    "num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
}  # fmt: skip
ON_CPU = """--device cpu --dtype float16 --attention-backend torch_native
    --max-total-tokens 2048 --max-running-requests 6 --max-mamba-cache-size 40"""


@pytest.mark.skipif(ON_GPU, reason="on a GPU, run the command itself")
@pytest.mark.timeout(900)
def test_both_sides_run_behind_the_guard_and_agree_on_random_weights(tmp_path, monkeypatch):
    for name, value in {**environment(tmp_path), "TILESTEP_SGLANG_BACKEND": "torch"}.items():
        monkeypatch.setenv(name, value)
    log_probs, strangers = SglangDriver.log_probs, []

    def knock_and_ask(driver):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(driver.server._url("/server_info"))
        strangers.append(refusal.value.code)
        driver.wave(Load.parse("2:8:3:2"), "wave")
        return log_probs(driver)

    monkeypatch.setattr(SglangDriver, "log_probs", knock_and_ask)
    (config := tmp_path / "config.json").write_text(json.dumps(PRESETS["qwen3.5-35b"].config | SIZES))
    options = "--engine sglang --format fp8_block --load 2:8:3:2 --repeats 1 --json"
    status, printed = tilestep(
        "serve-bench", str(config), *options.split(), str(tmp_path / "run.json"), "--", *ON_CPU.split()
    )
    assert status == 0, printed
    run = ServingRun.read(tmp_path / "run.json")
    assert run.engine == "SGLang" and run.verdict.kind == "agree" and "sglang serve ... --device cpu" in printed
    assert run.sides["plugin"].parts["moe_blocks"]["served"] == 2 and not run.sides["stock"].parts
    for side in run.sides.values():
        ((repeat,),) = (timings.repeats for timings in side.loads.values())
        assert (repeat.prompt_tokens, repeat.cached_tokens) == (16, 0) and set(repeat.median_ms) >= {"ttft", "e2el"}
    assert strangers == [403, 403]
