"""Real engines on several CPU ranks, over loopback, against transformers in fp32."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from engines import BLOCKS, EXPERTS, ON_CPU, assert_served, run_engine
from reference import SAMPLING, distance, waves
from test_published_checkpoints import MODELS, checkpoint

pytestmark = pytest.mark.timeout(1800)

ENGINE = {"skip_tokenizer_init": True, "max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 384}
ENGINE |= {"enforce_eager": True}
OURS = {**ON_CPU, "TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "torch"}
OURS |= {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}  # Both ranks share one NUMA node.
GDN = ("gdn_layers", "gdn_mixed", "gdn_decode", "compute_slot_mappings")
# One rank is off by 0.006 in bf16 and int4, and by 0.019 in FP8. A lost or doubled expert is off by ten times that.
LIMITS = {"bf16": 0.01, "compressed int4": 0.01, "fp8 by block": 0.025}
PROMPTS = [waves()[0][index] for index in (3, 8, 2, 5)]


def job_for(folder, prompts, **options):
    return {"engine": {**ENGINE, "model": str(folder / "model"), **options}, "sampling": SAMPLING, "waves": [prompts]}


@pytest.mark.parametrize(
    ("kind", "expert_parallel"),
    [("fp8 by block", False), ("compressed int4", False), ("bf16", True)],
    ids=["tensor parallel, FP8", "tensor parallel, int4", "expert parallel, bf16"],
)
def test_a_sharded_model_keeps_its_log_probabilities(tmp_path, kind, expert_parallel):
    model = checkpoint(MODELS["qwen3-next"](), kind, tmp_path / "model").cpu()
    job = job_for(tmp_path, PROMPTS, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)
    ours = run_engine(tmp_path, job, **OURS)
    error = distance(model, PROMPTS, ours["answers"])
    print(f"{kind}: off by {error:.4f}")
    assert_served(ours, (*GDN, *BLOCKS), workers=2)
    assert error < LIMITS[kind]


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
    model, shares = checkpoint(MODELS[name](), kind, tmp_path / "model").cpu(), [PROMPTS, PROMPTS[2:3]]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {
            "VLLM_DP_SIZE": "2",
            "VLLM_DP_MASTER_IP": "127.0.0.1",
            "VLLM_DP_MASTER_PORT": str(probe.getsockname()[1]),
        }

    def serve(rank):
        job = job_for(tmp_path, shares[rank], enable_expert_parallel=True, tensor_parallel_size=shards) | {
            "outlives": str(tmp_path)
        }
        own = {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        return run_engine(tmp_path / f"rank-{rank}", job, **OURS, **group, **own, TILESTEP_FUSED_MC2="2")

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(serve, range(2)))
    for prompts, ours in zip(shares, ranks, strict=True):
        error, dispatched = distance(model, prompts, ours["answers"]), [f"dispatch_{method}" for method in methods]
        print(f"{kind}: off by {error:.4f}")
        assert_served(ours, (*EXPERTS, "dispatch_layers", *dispatched), workers=shards)
        assert error < LIMITS[kind]
