"""A real server under a random load, with preemption and cancelled requests.

SOAK_SECONDS changes the five minutes, and SOAK_REQUESTS makes it go on until it has sent that many.
"""

import json
import os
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
    "speculative-config": json.dumps(SPECULATION),
}
# Too few blocks for all the rows. With a ring, the drafts need none of their own.
BLOCKS_EACH = {"--no-use-replayssm": 8, "--use-replayssm": 3}
KERNELS = {"enable_flashinfer_autotune": False, "enable_jit_warmup": False}
if ON_GPU:
    OPTIONS |= {"gpu-memory-utilization": 0.02, "kv-cache-memory-bytes": 2**28}
    OPTIONS |= {"kernel-config": json.dumps({**KERNELS, "moe_backend": "triton"})}
else:
    OPTIONS |= {"distributed-executor-backend": "uni", "kernel-config": json.dumps(KERNELS)}


def memory_of(server):
    worker = server.call("tilestep_process")
    return {"host": psutil.Process(worker["pid"]).memory_info().rss / 2**20, "device": worker["device_bytes"] / 2**20}


@pytest.fixture(scope="module", params=BLOCKS_EACH, ids=["plain states", "a ring"])
def soak(request, tmp_path_factory):
    if request.param == "--use-replayssm" and not spellings()["ring_cursors"]:
        pytest.skip("this vLLM has no ring for drafts")
    folder = tmp_path_factory.mktemp("soak")
    CONFIGS["qwen3.5"]().to_json_file(folder / "config.json")
    arguments = Model.find(str(folder / "config.json")).server_arguments(folder, 1024)
    arguments += [request.param, f"--num-gpu-blocks-override={BLOCKS_EACH[request.param] * ROWS}"]
    arguments += [f"--{name}={value}" for name, value in OPTIONS.items()] + ([] if ON_GPU else ["--enforce-eager"])
    settings = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton"}
    if not ON_GPU:
        settings |= {**ON_CPU, "TILESTEP_VLLM_BACKEND": "torch", "VLLM_CACHE_ROOT": str(folder / "cache")}
        settings |= FEW_MATMULS
    with plugin_server(arguments, environment(**settings), folder / "log") as server:
        server.wait_until_ready()
        server.call("tilestep_log_compiles")
        # The allocators and vLLM's own kernels settle in the first third. There are more clients than rows.
        outcomes = run_traffic(server, ROWS + 2, SECONDS / 3, REQUESTS / 3, seed=0)
        early = memory_of(server)
        outcomes += run_traffic(server, ROWS + 2, SECONDS * 2 / 3, REQUESTS * 2 / 3, seed=1)
        late, counts = memory_of(server), server.call("tilestep_counts")
        counters = {name: server.counter(name) for name in ("num_preemptions", "prefix_cache_hits", "request_success")}
        log = (folder / "log").read_text()
    return SimpleNamespace(outcomes=outcomes, early=early, late=late, counts=counts, log=log, **counters)


def test_no_request_fails_unless_it_is_cancelled(soak):
    print(dict(soak.outcomes))
    assert soak.outcomes.keys() == {FINISHED, CANCELLED}


def test_the_server_preempted_dropped_and_reused(soak):
    print(f"{soak.num_preemptions} preemptions, {soak.prefix_cache_hits} cached tokens, {soak.request_success} ended")
    assert soak.num_preemptions > 0 and soak.prefix_cache_hits > 0
    assert soak.outcomes[FINISHED] <= soak.request_success < soak.outcomes[FINISHED] + soak.outcomes[CANCELLED]


def test_our_parts_served_every_call(soak):
    assert_served(vars(soak), (*DELTA_RULE, "gdn_speculative", "compute_slot_mappings", *BLOCKS, *LAYERS))
    assert_served(vars(soak), ["shortlist_logits"])


@pytest.mark.skipif(not ON_GPU, reason="our kernels are compiled only for a GPU")
def test_none_of_our_kernels_is_compiled_after_start_up(soak):
    assert_none_of_ours_compiled_late(soak.log)


@pytest.mark.parametrize("kind", ["host", pytest.param("device", marks=pytest.mark.gpu)])
def test_the_worker_holds_its_memory(soak, kind):
    print(f"{kind} memory went from {soak.early[kind]:.1f} to {soak.late[kind]:.1f} MiB")
    assert 0 < soak.late[kind] <= soak.early[kind] + MARGIN
