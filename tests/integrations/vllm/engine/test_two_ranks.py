"""Real engines on several ranks, over loopback, against transformers in fp32.

Where there are GPUs, each rank takes one and uses graphs, and the plugin is held to stock's own distance. On a CPU
stock cannot run most of these, so there the limits are fixed.
"""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engines import BLOCKS, EXPERTS, LAYERS, ON_CPU_RANKS, ON_GPU, assert_served, run_engine
from reference import LIMIT, SAMPLING, distance, waves
from test_published_checkpoints import ENGINE as ONE_RANK
from test_published_checkpoints import MODELS, checkpoint

pytestmark = pytest.mark.timeout(1800)

ENGINE = {**ONE_RANK, "max_num_seqs": 4, "distributed_executor_backend": None}
OURS = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton"}
if not ON_GPU:
    OURS |= {**ON_CPU_RANKS, "TILESTEP_VLLM_BACKEND": "torch"}
GDN = ("gdn_layers", "gdn_mixed", "gdn_decode", "compute_slot_mappings")
# One rank is off by 0.006 in bf16 and int4, and by 0.019 in FP8. A lost or doubled expert is off by ten times that.
LIMITS = {"bf16": 0.01, "compressed int4": 0.01, "fp8 by block": 0.025}
PROMPTS = [waves()[0][index] for index in (3, 8, 2, 5)]


def job_for(folder, prompts, **options):
    return {"engine": {**ENGINE, "model": str(folder / "model"), **options}, "sampling": SAMPLING, "waves": [prompts]}


def require_cards(ranks):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, since NCCL refuses two ranks on one")


def assert_near(model, kind, prompts, ours, stock):
    error = distance(model, prompts, ours["answers"])
    limit = LIMIT * distance(model, prompts, stock["answers"]) if ON_GPU else LIMITS[kind]
    print(f"{kind}: off by {error:.4f}, and may be by {limit:.4f}")
    assert limit < 0.1 * LIMIT, "stock itself is far off, so the comparison says nothing"
    assert error < limit
    assert ("Graph capturing finished" in ours["log"]) == ON_GPU


@pytest.mark.parametrize(
    ("kind", "expert_parallel"),
    [("fp8 by block", False), ("compressed int4", False), ("bf16", True)],
    ids=["tensor parallel, FP8", "tensor parallel, int4", "expert parallel, bf16"],
)
def test_a_sharded_model_keeps_its_log_probabilities(tmp_path, kind, expert_parallel):
    require_cards(2)
    model = checkpoint(MODELS["qwen3-next"](), kind, tmp_path / "model").cpu()
    job = job_for(tmp_path, PROMPTS, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)
    ours = run_engine(tmp_path / "plugin", job, **OURS)
    # On GPUs, vLLM may fuse a compiled model's norms with its all-reduce, and then keeps them.
    assert_served(ours, (*GDN, *BLOCKS, *(() if ON_GPU else LAYERS)), workers=2)
    assert_near(model, kind, PROMPTS, ours, ON_GPU and run_engine(tmp_path / "stock", job))


def run_data_parallel(folder, jobs, **changes):
    """One engine for each job, as the ranks of one group."""
    folder.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    changes |= {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": port}

    def serve(rank):
        own = {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        return run_engine(folder / f"rank-{rank}", {**jobs[rank], "outlives": str(folder)}, **changes, **own)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(serve, range(2)))


@pytest.mark.parametrize(
    ("name", "kind", "shards", "methods"),
    [
        pytest.param("qwen3-next", "fp8 by block", 1, ["fused_mc2", "alltoall"], id="fused dispatch, FP8"),
        pytest.param("qwen3-next", "bf16", 2, ["mc2"], id="2 x 2 ranks that divide the tokens"),
        pytest.param("mixtral", "bf16", 2, ["mc2", "alltoall"], id="2 x 2 ranks that repeat the tokens"),
    ],
)
def test_data_parallel_ranks_keep_their_log_probabilities(tmp_path, name, kind, shards, methods):
    """Rank 1 has one prompt and ends first, so it then takes part in dummy runs."""
    require_cards(2 * shards)
    model, shares = checkpoint(MODELS[name](), kind, tmp_path / "model").cpu(), [PROMPTS, PROMPTS[2:3]]
    jobs = [job_for(tmp_path, share, enable_expert_parallel=True, tensor_parallel_size=shards) for share in shares]
    ranks = run_data_parallel(tmp_path / "plugin", jobs, **OURS, TILESTEP_FUSED_MC2="2")
    stocks = run_data_parallel(tmp_path / "stock", jobs) if ON_GPU else [None, None]
    for prompts, ours, stock in zip(shares, ranks, stocks, strict=True):
        assert_served(ours, (*EXPERTS, "dispatch_layers", *(f"dispatch_{way}" for way in methods)), workers=shards)
        assert_near(model, kind, prompts, ours, stock)
