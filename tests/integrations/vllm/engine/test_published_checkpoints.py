"""Small checkpoints in the published formats, in a real engine, against transformers on the numbers that they hold.

On a GPU the plugin is held to stock's own distance. On a CPU stock has no kernel for most of them, so there the test
only shows that the checkpoint loads, is served, and comes out near transformers.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from engines import BLOCKS, EXPERTS, ON_CPU, ON_GPU, assert_served, run_engine
from quantising import ROUTED, WITH_SHARED, write_quantised
from reference import HIDDEN, LIMIT, SAMPLING, VOCABULARY, distance, in_fp32, random_model, waves

pytestmark = pytest.mark.timeout(1800)

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "num_experts_per_tok": 4, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip
QWEN = {**SIZES, "num_experts": 8, "moe_intermediate_size": 256}
HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
DEEPSEEK = {
    **SIZES, "num_key_value_heads": 4, "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "q_lora_rank": 128,
    "moe_intermediate_size": 256, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc",
}  # fmt: skip
SIGMOID = {**SIZES, "head_dim": 128, "n_routed_experts": 8, "moe_intermediate_size": 256}
NEMOTRON = {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 256}
MODELS = {
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**QWEN, **HYBRID, shared_expert_intermediate_size=256),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**QWEN, norm_topk_prob=True),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=8, intermediate_size=256),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES, num_local_experts=8, intermediate_size=256),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(**DEEPSEEK),
    "kimi-k2": lambda: transformers.DeepseekV3Config(**DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "glm-4.5": lambda: transformers.Glm4MoeConfig(**SIGMOID, first_k_dense_replace=0),
    "nemotron-h": lambda: transformers.NemotronHConfig(**SIGMOID, **NEMOTRON),
}
CASES = [
    ("qwen3-next", "fp8 by block"),
    ("qwen3-next", "compressed int4"),
    ("qwen3-moe", "gptq"),
    ("qwen3-moe", "awq"),
    ("gpt-oss", "mxfp4"),
    ("glm-4.5", "fp8 by block"),
    # A CPU without AMX has no kernel for DeepSeek's attention, and vLLM refuses ungated experts on any CPU.
    pytest.param("deepseek-v3", "bf16", marks=pytest.mark.gpu),
    pytest.param("kimi-k2", "compressed int4", marks=pytest.mark.gpu),
    pytest.param("nemotron-h", "bf16", marks=pytest.mark.gpu),
]
WITHOUT_BLOCKS = ("gpt-oss", "glm-4.5", "nemotron-h")  # These compute their routers' logits themselves.
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 384}
if ON_GPU:
    ENGINE |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**28}
    ENGINE |= {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 8, 96]}}
    ENGINE |= {"kernel_config": {"enable_flashinfer_autotune": False, "enable_jit_warmup": False}}
else:
    ENGINE |= {"distributed_executor_backend": "uni", "enforce_eager": True}


@torch.no_grad()
def checkpoint(config, kind, folder):
    """Save the quantised model in `folder`, and return its twin in fp32."""
    model, twin = random_model(config), folder.with_name("twin")
    for name, tensor in model.state_dict().items():
        if name.endswith(("correction_bias", "proj_bias", "router.bias")):
            tensor.normal_(std=0.05)
    model.save_pretrained(twin)
    write_quantised(twin, folder, kind, WITH_SHARED if "fp8" in kind else ROUTED)
    return in_fp32(twin, "cuda" if ON_GPU else "cpu")


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_every_layer_is_served_and_keeps_its_log_probabilities(tmp_path, name, kind):
    model, prompts = checkpoint(MODELS[name](), kind, tmp_path / "model"), waves()[0][: 12 if ON_GPU else 4]
    job = {"engine": {**ENGINE, "model": str(tmp_path / "model")}, "sampling": SAMPLING, "waves": [prompts]}
    if name == "nemotron-h":  # It has no Mamba layer here, and vLLM's prefix cache would look for one.
        job["engine"]["enable_prefix_caching"] = False
    if kind == "bf16":  # As in `test_log_probabilities.py`.
        job["engine"]["kernel_config"] = {**ENGINE["kernel_config"], "moe_backend": "triton"}
    plugin = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton" if ON_GPU else "torch"}
    with ThreadPoolExecutor(2) as pool:
        stock = ON_GPU and pool.submit(run_engine, tmp_path / "stock", job)
        ours = run_engine(tmp_path / "plugin", job, **plugin, **({} if ON_GPU else ON_CPU))
    assert_served(ours, EXPERTS if name in WITHOUT_BLOCKS else BLOCKS)
    got = distance(model, prompts, ours["answers"])
    limit = LIMIT * distance(model, prompts, stock.result()["answers"]) if stock else 0.1
    print(f"{name}, {kind}: the plugin is off by {got:.4f}, and may be by {limit:.4f}")
    assert got <= limit <= 0.1 * LIMIT
