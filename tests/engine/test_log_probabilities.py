"""A real engine on a GPU, with graphs, chunked prefill, prefix caching and MTP, against transformers in fp32."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from drafting import CONFIGS, SPECULATION, checkpoint
from engines import BLOCKS, DELTA_RULE, LAYERS, assert_served, run_engine
from reference import LIMIT, SAMPLING, distance, waves

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 384,
    "enable_prefix_caching": True,
    "mamba_ssm_cache_dtype": "float32",
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"cudagraph_capture_sizes": [3, 6, 12, 24, 96]},
    "kernel_config": {"moe_backend": "triton", "enable_flashinfer_autotune": False, "enable_jit_warmup": False},
    "speculative_config": SPECULATION,
}
EVERYTHING = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton"}
PARTS = (*DELTA_RULE, "gdn_speculative", "compute_slot_mappings", *BLOCKS, *LAYERS)


@pytest.fixture(scope="module", params=CONFIGS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model, prompts = checkpoint(CONFIGS[request.param](), folder / "model", "cuda"), waves()
    job = {"engine": {**ENGINE, "model": str(folder / "model")}, "sampling": SAMPLING, "waves": prompts}
    with ThreadPoolExecutor(2) as pool:
        stock = pool.submit(run_engine, folder / "stock", job)
        ours = pool.submit(run_engine, folder / "plugin", {**job, "lose_states": True}, **EVERYTHING)
    return SimpleNamespace(name=request.param, model=model, waves=prompts, stock=stock.result(), ours=ours.result())


def test_the_plugin_is_as_close_to_transformers_as_stock(run):
    prompts = [prompt for wave in run.waves for prompt in wave]
    stock, ours = (distance(run.model, prompts, side["answers"]) for side in (run.stock, run.ours))
    print(f"{run.name}: stock is off by {stock:.4f}, and the plugin by {ours:.4f}")
    assert_served(run.ours, PARTS)
    assert stock < 0.1, "stock itself is far off, so the comparison says nothing"
    assert ours <= LIMIT * stock


@pytest.mark.parametrize("state", ["conv", "recurrent"])
def test_a_lost_state_would_fail_that_comparison(run, state):
    first = run.waves[0]
    stock = distance(run.model, first, run.stock["answers"][: len(first)])
    robbed = distance(run.model, first, run.ours[f"lost {state}"])
    print(f"{run.name}: stock is off by {stock:.4f}, and a lost {state} state by {robbed:.4f}")
    assert robbed > LIMIT * stock


def test_both_engines_used_graphs_the_cache_and_every_accepted_count(run):
    for side in (run.stock, run.ours):
        drafts = side["metrics"]["vllm:spec_decode_num_drafts"]
        at_least_one, both = side["metrics"]["vllm:spec_decode_num_accepted_tokens_per_pos"]
        cached = [answer["cached"] for answer in side["answers"]]
        print(f"{run.name}: {drafts - at_least_one}, {at_least_one - both} and {both} steps kept 0, 1 and 2 drafts")
        print(f"{run.name}: tokens from the cache: {cached}")
        assert drafts > at_least_one > both > 0
        assert sum(map(bool, cached)) >= 2
        assert "Graph capturing finished" in side["log"]
        assert ("torch.compile took" in side["log"]) == (run.name == "qwen3-next")


def test_none_of_our_kernels_is_compiled_while_serving(run):
    assert "Kernel JIT monitor activated" in run.ours["log"]
    late = re.findall(r"JIT compilation during inference: (\w+)", run.ours["log"])
    assert [name for name in late if name.startswith(("conv_", "delta_", "linear_", "moe_", "router_", "slot_"))] == []
