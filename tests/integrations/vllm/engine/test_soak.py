"""A real server under a random load, with preemption and cancelled requests.

SOAK_SECONDS changes the five minutes, and SOAK_REQUESTS makes it go on until it has sent that many.
"""

import json
import os
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
from drafting import CONFIGS, SPECULATION
from engines import (
    BLOCKS,
    DELTA_RULE,
    LAYERS,
    ON_CPU,
    ON_GPU,
    assert_none_of_ours_compiled_late,
    assert_served,
    environment,
    plugin_server,
)
from traffic import CANCELLED, FINISHED, run_traffic

from tilestep.harness.serving.model import Model
from tilestep.integrations.vllm.releases import spellings

SECONDS, REQUESTS = float(os.environ.get("SOAK_SECONDS", 300)), int(os.environ.get("SOAK_REQUESTS", 0))
pytestmark = pytest.mark.timeout(1800 + SECONDS)

MARGIN = 64  # In MiB, of each kind of memory.
# On a CPU with bf16 instructions, PyTorch keeps a oneDNN matmul for each shape, which would pass for a leak.
FEW_MATMULS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
ROWS = 16 if ON_GPU else 6
OPTIONS = {
    "max-model-len": 1024,
    "max-num-seqs": ROWS,
    "max-num-batched-tokens": 384,
    "mamba-ssm-cache-dtype": "float32",
}
# Whether each has a ring and drafts, and its blocks for a row, which are too few. A ring's drafts need none.
SERVERS = {"plain states": (False, True, 8), "a ring": (True, True, 3), "no drafts": (True, False, 3)}
KERNELS = {"enable_flashinfer_autotune": False, "enable_jit_warmup": False}
if ON_GPU:
    OPTIONS |= {"gpu-memory-utilization": 0.02, "kv-cache-memory-bytes": 2**28}
    OPTIONS |= {"kernel-config": json.dumps({**KERNELS, "moe_backend": "triton"})}
else:
    OPTIONS |= {"distributed-executor-backend": "uni", "kernel-config": json.dumps(KERNELS)}


def memory_of(server):
    worker = server.call("tilestep_process")
    return {"host": psutil.Process(worker["pid"]).memory_info().rss / 2**20, "device": worker["device_bytes"] / 2**20}


def traffic(server, share, seed):
    """Half of it has few clients and no log probabilities, so that we replay steps and sampling."""
    kinds = [(ROWS + 2, 1), (3, None)]
    seconds, requests = SECONDS * share / len(kinds), REQUESTS * share / len(kinds)
    return sum((run_traffic(server, count, seconds, requests, seed, logprobs) for count, logprobs in kinds), Counter())


@pytest.fixture(scope="module", params=SERVERS)
def soak(request, tmp_path_factory):
    has_ring, has_drafts, blocks = SERVERS[request.param]
    if has_ring and has_drafts and not spellings()["ring_cursors"]:
        pytest.skip("this vLLM has no ring for drafts")
    folder = tmp_path_factory.mktemp("soak")
    CONFIGS["qwen3.5"]().to_json_file(folder / "config.json")
    arguments = Model.find(str(folder / "config.json")).server_arguments(folder, 1024)
    arguments += [f"--{'' if has_ring else 'no-'}use-replayssm", f"--num-gpu-blocks-override={blocks * ROWS}"]
    arguments += [f"--speculative-config={json.dumps(SPECULATION)}"] * has_drafts
    arguments += [f"--{name}={value}" for name, value in OPTIONS.items()] + ([] if ON_GPU else ["--enforce-eager"])
    settings = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton"}
    if not ON_GPU:
        settings |= {**ON_CPU, "TILESTEP_VLLM_BACKEND": "torch", "VLLM_CACHE_ROOT": str(folder / "cache")}
        settings |= FEW_MATMULS
    with plugin_server(arguments, environment(**settings), folder / "log") as server:
        server.wait_until_ready()
        server.call("tilestep_log_compiles")
        # The allocators and vLLM's own kernels settle in the first third. There are more clients than rows.
        outcomes = traffic(server, 1 / 3, seed=0)
        early = memory_of(server)
        outcomes += traffic(server, 2 / 3, seed=1)
        late, counts = memory_of(server), server.call("tilestep_counts")
        counters = {name: server.counter(name) for name in ("num_preemptions", "prefix_cache_hits", "request_success")}
        log = (folder / "log").read_text()
    return SimpleNamespace(
        outcomes=outcomes, early=early, late=late, counts=counts, log=log, drafts=has_drafts, **counters
    )


def test_no_request_fails_unless_it_is_cancelled(soak):
    print(dict(soak.outcomes))
    assert soak.outcomes.keys() == {FINISHED, CANCELLED}


def test_the_server_preempted_dropped_and_reused(soak):
    print(f"{soak.num_preemptions} preemptions, {soak.prefix_cache_hits} cached tokens, {soak.request_success} ended")
    assert soak.num_preemptions > 0 and soak.prefix_cache_hits > 0
    assert soak.outcomes[FINISHED] <= soak.request_success < soak.outcomes[FINISHED] + soak.outcomes[CANCELLED]


def test_our_parts_served_every_call(soak):
    assert_served(vars(soak), (*DELTA_RULE, "compute_slot_mappings", *BLOCKS, *LAYERS))
    assert_served(vars(soak), ("gdn_speculative", "shortlist_logits") if soak.drafts else ("gdn_decode",))
    if ON_GPU:
        assert_served(vars(soak), ("norm_moe_block", "qk_norm_rope", "decode_attention", "step_inputs", "step_samples"))
        assert_served(vars(soak), ["step_drafts"] * soak.drafts)


@pytest.mark.skipif(not ON_GPU, reason="our kernels are compiled only for a GPU")
def test_none_of_our_kernels_is_compiled_after_start_up(soak):
    assert_none_of_ours_compiled_late(soak.log)


@pytest.mark.parametrize("kind", ["host", pytest.param("device", marks=pytest.mark.gpu)])
def test_the_worker_holds_its_memory(soak, kind):
    print(f"{kind} memory went from {soak.early[kind]:.1f} to {soak.late[kind]:.1f} MiB")
    assert 0 < soak.late[kind] <= soak.early[kind] + MARGIN
