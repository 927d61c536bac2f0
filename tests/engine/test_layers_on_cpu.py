"""A real engine on the CPU with our norms and projections, against transformers in fp32."""

import pytest
import torch
import transformers
from drafting import CONFIGS, SIZES, SPECULATION, checkpoint
from engines import LAYERS, ON_CPU, assert_served, run_engine
from reference import SAMPLING, VOCABULARY, distance

pytestmark = pytest.mark.timeout(1800)

ENGINE = {
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "uni",
    "max_model_len": 512,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 512,
    "enable_prefix_caching": False,
    "mamba_ssm_cache_dtype": "float32",
    "kernel_config": {"enable_jit_warmup": False},
}
DENSE = {name: size for name, size in SIZES.items() if "expert" not in name and "moe" not in name}
MODELS = {**CONFIGS, "dense qwen3.5": lambda: transformers.Qwen3_5TextConfig(**DENSE, intermediate_size=384)}
AS_ON_NVIDIA = {"Qwen3_5MoeForCausalLM": "vllm.models.qwen3_5.nvidia.model:Qwen3_5MoeForCausalLM"}
BF16_NOISE = 0.015


@pytest.mark.parametrize(
    ("name", "parts", "options"),
    [
        ("qwen3-next", "all", {}),
        ("qwen3.5", "all", {"enforce_eager": True, "speculative_config": SPECULATION}),
        ("qwen3.5", "all", {"enforce_eager": True, "model_class_overrides": AS_ON_NVIDIA}),
        ("dense qwen3.5", "gdn,layer", {"enforce_eager": True}),
        ("qwen3-next", "layer", {"enforce_eager": True}),
    ],
    ids=["compiled", "with drafts", "as on NVIDIA", "dense", "alone"],
)
def test_small_and_large_steps_keep_their_log_probabilities(tmp_path, name, parts, options):
    model, random = checkpoint(MODELS[name](), tmp_path / "model", "cpu"), torch.Generator().manual_seed(1)
    waves = [[torch.randint(VOCABULARY, (n,), generator=random).tolist() for n in wave] for wave in ([2], [90, 32])]
    job = {"engine": {**ENGINE, "model": str(tmp_path / "model"), **options}, "sampling": SAMPLING, "waves": waves}
    plugin = {"TILESTEP_VLLM": parts, "TILESTEP_VLLM_BACKEND": "torch", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    ours = run_engine(tmp_path, job, **ON_CPU, **plugin)
    error = distance(model, waves[0] + waves[1], ours["answers"])
    print(f"{name} with {parts} is off by {error:.4f}")
    assert_served(ours, LAYERS)
    assert error < BF16_NOISE
    assert ("saved AOT compiled function" in ours["log"]) == ("enforce_eager" not in options)
