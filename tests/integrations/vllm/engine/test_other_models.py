"""Dense Qwen3.5, 4-bit projections, Qwen4 and their shards in real engines, against transformers in fp32.

On a GPU the plugin is held to stock's own distance. On a CPU our operators are in PyTorch, vLLM's 4-bit kernels have
stand-ins, and the limit is fixed.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
import transformers
from adapters.published import CHECKPOINTS
from drafting import DENSE, SIZES
from engines import BLOCKS, HERE, LAYERS, ON_CPU, ON_CPU_RANKS, ON_GPU, assert_served, run_engine
from reference import LIMIT, SAMPLING, VOCABULARY, distance, in_fp32, random_model, waves
from safetensors.torch import load_file, save_file
from test_published_checkpoints import ENGINE

from tilestep.integrations.common.policy import MAX_FEW_HEADS_PROMPT

pytestmark = pytest.mark.timeout(1800)

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN4 = {"hc_lowrank": 64, "output_gate_type": "sigmoid", "indexer_n_heads": 4, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}}
MODELS = {
    "dense": lambda: transformers.Qwen3_5TextConfig(**DENSE | TWO_LAYERS, intermediate_size=1024),
    # The 27B's hidden size, which takes the kernels for long rows.
    "wide": lambda: transformers.Qwen3_5TextConfig(
        **DENSE | TWO_LAYERS | {"hidden_size": 5120}, intermediate_size=5120
    ),
    "moe": lambda: transformers.Qwen3_5MoeTextConfig(**SIZES | TWO_LAYERS),
    "qwen4": lambda: transformers.Qwen4ExpTextConfig(**SIZES | TWO_LAYERS, **QWEN4),
}
MIXERS, MLPS = r"\.(in_proj_qkv|in_proj_z|out_proj|[qkvo]_proj)\.weight$", r"\.(gate|up|down)_proj\.weight$"
AS_ON_NVIDIA = {
    name: f"vllm.models.qwen3_5.nvidia.model:{name}" for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
}
PROMPTS = [waves()[0][index] for index in (range(12) if ON_GPU else (3, 2, 7))]
FIXED_LIMIT = 0.01  # As in `test_two_ranks.py`.


def scheme_for(kind, quantised, plain):
    """The `quantization_config` of a checkpoint with these quantised and plain modules."""
    if kind in ("nvfp4", "mixed"):
        entries = {"nvfp4": {"quant_algo": "W4A16_NVFP4", "group_size": 16}, "modelopt fp8": {"quant_algo": "FP8"}}
        listed = {module: entries[own] for module, own in quantised.items()}
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    scheme = deepcopy(CHECKPOINTS[kind][1])
    for group in scheme.get("config_groups", {}).values():
        group["targets"] = ["Linear"]
    return scheme | {"ignore" if "config_groups" in scheme else "modules_to_not_convert": plain}


@torch.no_grad()
def checkpoint(name, kind, folder, seed=0):
    """Save a model whose projections and MLPs are all of this kind, and return its twin in fp32."""
    twin = folder.with_name(f"{folder.name}-twin")
    random_model(MODELS[name](), seed).save_pretrained(twin)
    floats, config = load_file(twin / "model.safetensors"), json.loads((twin / "config.json").read_text())
    kinds = {MIXERS: "modelopt fp8", MLPS: "nvfp4"} if kind == "mixed" else {MIXERS: kind, MLPS: kind}
    stored, quantised, plain = {}, {}, []
    for key, weight in floats.items():
        module, own = (
            key.removesuffix(".weight"),
            next((own for each, own in kinds.items() if re.search(each, key)), None),
        )
        if own in (None, "bf16"):
            stored[key] = weight
            plain += [module] * (weight.dim() > 1)
            continue
        weight[0, 0] = 7 / weight.shape[1] ** 0.5  # The projections that vLLM fuses must share a scale.
        parts, meant = CHECKPOINTS[own][0](weight.float())
        stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        floats[key], quantised[module] = meant.float(), own
    if quantised:
        config["quantization_config"] = scheme_for(kind, quantised, plain)
    if not ON_GPU:  # Qwen4's indexer needs CUDA. It would choose every token of prompts as short as ours.
        config, stored = ({key: own for key, own in each.items() if "indexer" not in key} for each in (config, stored))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    save_file(floats, twin / "model.safetensors")
    return in_fp32(twin, "cuda" if ON_GPU else "cpu")


def compare(folder, name, kind, prompts=PROMPTS, ranks=1, environment=(), reloads=False, **options):
    """Run the plugin, and on a GPU stock too. The last prompt runs again alone, so that steps have one token.

    With `reloads`, the engine starts on other weights, and then loads the model's.
    """
    model, engine = checkpoint(name, kind, folder / "model"), {**ENGINE, "model": str(folder / "model"), **options}
    plugin = {"TILESTEP_VLLM": "all", "TILESTEP_VLLM_BACKEND": "triton" if ON_GPU else "torch", **dict(environment)}
    if ranks > 1:
        engine |= {"tensor_parallel_size": ranks, "distributed_executor_backend": None}
    if ON_GPU and kind == "bf16":  # As in `test_log_probabilities.py`.
        engine["kernel_config"] = {**ENGINE["kernel_config"], "moe_backend": "triton"}
    if not ON_GPU:
        engine |= {"worker_extension_cls": "cpu_stand_ins.CpuStandIns", "model_class_overrides": AS_ON_NVIDIA}
        engine |= {"enable_prefix_caching": False}
        plugin |= ON_CPU_RANKS if ranks > 1 else ON_CPU
        plugin["PYTHONPATH"] += os.pathsep + str(HERE / "extension")
    job, asked = {"engine": engine, "sampling": SAMPLING, "waves": [prompts, prompts[-1:]]}, [*prompts, prompts[-1]]
    if reloads:
        checkpoint(name, kind, folder / "first", seed=1)
        job |= {"stages": {"answers": {"weights": engine["model"], "waves": job["waves"]}}, "waves": []}
        engine["model"] = str(folder / "first")
    with ThreadPoolExecutor(1) as pool:
        stock = ON_GPU and pool.submit(run_engine, folder / "stock", job)
        ours = run_engine(folder / "plugin", job, **plugin)
    got = distance(model, asked, ours["answers"])
    limit = LIMIT * distance(model, asked, stock.result()["answers"]) if stock else FIXED_LIMIT
    print(f"{name}, {kind}, {ranks} ranks: the plugin is off by {got:.4f}, and may be by {limit:.4f}")
    assert got <= limit <= 0.1 * LIMIT
    assert "could not compare" not in ours["log"]
    return ours


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("dense", kind) for kind in ("bf16", "compressed int4", "gptq")),
        *(("moe", kind) for kind in ("compressed int4", "nvfp4")),
        ("qwen4", "bf16"),
        # We can read none of a CPU's FP8 linear layers.
        *(on_a_gpu(*case) for case in (("wide", "fp8 by block"), ("moe", "mixed"), ("qwen4", "fp8 by block"))),
        on_a_gpu("wide", "compressed int4"),
    ],
)
def test_every_projection_is_served_and_keeps_its_log_probabilities(tmp_path, name, kind):
    ours = compare(tmp_path, name, kind)
    has_experts = name in ("moe", "qwen4")
    assert_served(ours, ("gdn_layers", *LAYERS, *BLOCKS * has_experts))
    assert ours["counts"]["layer_projections"]["served"] == (5 if has_experts else 9)
    assert ("shared expert of" in ours["log"]) == has_experts


@pytest.mark.parametrize(
    ("name", "kind", "defers"),
    [("dense", "bf16", True), ("dense", "gptq", False), ("moe", "compressed int4", True), ("qwen4", "bf16", False)],
)
def test_two_ranks_keep_their_log_probabilities(tmp_path, name, kind, defers):
    """With `defers`, vLLM's next norm sums our projection's result over the ranks. On a GPU, vLLM decides that."""
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs, since NCCL refuses two ranks on one")
    ours = compare(tmp_path, name, kind, ranks=2, environment={"DEFER_ALL_REDUCE": "1" * defers})
    assert_served(ours, ("gdn_layers", *LAYERS, *BLOCKS * (name != "dense")), workers=2)


@pytest.mark.parametrize("kind", ["awq", "compressed nvfp4"])
def test_our_copies_follow_a_reload(tmp_path, kind):
    assert_served(compare(tmp_path, "dense", kind, reloads=True), LAYERS)


@pytest.mark.gpu
def test_with_few_heads_a_long_prompt_is_vllms_and_its_decode_steps_are_ours(tmp_path):
    random = torch.Generator().manual_seed(3)
    prompts = [
        torch.randint(VOCABULARY, (length,), generator=random).tolist() for length in (MAX_FEW_HEADS_PROMPT + 99, 40)
    ]
    ours = compare(tmp_path, "moe", "bf16", prompts, max_model_len=4096, max_num_batched_tokens=4096)
    assert any(
        "so few heads" in why for kind in ("gdn_prefill", "gdn_mixed") for why in ours["counts"][kind]["reasons"]
    )
    assert_served(ours, ("gdn_layers", "gdn_decode"))


@pytest.mark.gpu
def test_a_4_bit_model_is_served_with_vllms_own_memory_settings_and_warm_up(tmp_path):
    """The cache then grows after the graphs are captured, until it fills the card. So run nothing beside this."""
    model = checkpoint("moe", "compressed int4", tmp_path / "model")
    engine = {"model": str(tmp_path / "model"), "skip_tokenizer_init": True, "max_model_len": 1024}
    engine["kernel_config"] = {"enable_flashinfer_autotune": False}
    job = {"engine": engine, "sampling": SAMPLING, "waves": [PROMPTS, PROMPTS[-1:]]}
    ours = run_engine(tmp_path / "plugin", job, TILESTEP_VLLM="all", TILESTEP_VLLM_BACKEND="triton")
    assert distance(model, [*PROMPTS, PROMPTS[-1]], ours["answers"]) <= FIXED_LIMIT
    assert_served(ours, ("gdn_layers", *LAYERS, *BLOCKS))
