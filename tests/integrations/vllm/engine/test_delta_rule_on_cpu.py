"""A real engine on the CPU with our delta rule, chunked prefill and prefix caching, against transformers in fp32."""

import pytest
import torch
from drafting import CONFIGS, SPECULATION, checkpoint
from engines import DELTA_RULE, ON_CPU, assert_served, run_engine
from reference import SAMPLING, VOCABULARY, distance

from tilestep.integrations.vllm.releases import spellings

pytestmark = pytest.mark.timeout(1800)

ENGINE = {
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "mamba_ssm_cache_dtype": "float32",
}
RING = {"use_replayssm": True, "replayssm_buffer_len": 4}  # So short that every answer folds it several times.
OURS = {"TILESTEP_VLLM": "gdn", "TILESTEP_VLLM_BACKEND": "torch"}
BF16_NOISE = 0.015  # Stock vLLM is off by 0.01 on these models, and an engine that loses a state by over 0.2.


@pytest.mark.parametrize("ring", [{}, RING], ids=["plain states", "a ring"])
@pytest.mark.parametrize("speculation", [SPECULATION, None], ids=["with drafts", "without"])
def test_every_kind_of_step_keeps_its_log_probabilities(tmp_path, speculation, ring):
    if ring and speculation and not spellings()["ring_cursors"]:
        pytest.skip("this vLLM has no ring for drafts")
    config, random = CONFIGS["qwen3.5" if ring else "qwen3-next"](), torch.Generator().manual_seed(1)
    model = checkpoint(config, tmp_path / "model", "cpu")
    # The one-token prompt comes first. Beside drafts, vLLM 0.35 pads one with placeholders, and stock is far off too.
    first = [torch.randint(VOCABULARY, (length,), generator=random).tolist() for length in (1, 900, 700, 37)]
    second = [[*prompt, 5, 6, 7] for prompt in first[1:3]]
    engine = {**ENGINE, **ring, "model": str(tmp_path / "model"), "speculative_config": speculation}
    job = {"engine": engine, "sampling": SAMPLING, "waves": [first, second]}
    ours = run_engine(tmp_path, job, **ON_CPU, **OURS, VLLM_CACHE_ROOT=str(tmp_path / "cache"))
    errors = [
        distance(model, [prompt], [answer]) for prompt, answer in zip(first + second, ours["answers"], strict=True)
    ]
    cached = [answer["cached"] for answer in ours["answers"]]
    print(f"each prompt is off by {errors}, and took these tokens from the cache: {cached}")
    assert_served(ours, (*DELTA_RULE, "gdn_speculative" if speculation else "gdn_decode"))
    assert max(errors) < BF16_NOISE and any(cached)
    if speculation:
        at_least_one, both = ours["metrics"]["vllm:spec_decode_num_accepted_tokens_per_pos"]
        assert ours["metrics"]["vllm:spec_decode_num_drafts"] > at_least_one > both > 0
