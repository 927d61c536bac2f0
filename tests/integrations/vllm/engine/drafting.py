"""Four-layer Qwen checkpoints with a drafter, and the settings under which vLLM speculates with them."""

import re

import torch
import transformers
from quantising import ROUTED, WITH_PROJECTIONS, write_quantised
from reference import HIDDEN, VOCABULARY, in_fp32, random_model
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
DENSE = {name: size for name, size in SIZES.items() if "expert" not in name and "moe" not in name}
TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": HIDDEN}
# As published. It gives each token three positions.
ROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
CONFIGS = {
    "qwen3.5": lambda: transformers.Qwen3_5MoeTextConfig(**SIZES, mtp_num_hidden_layers=1),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**SIZES, num_nextn_predict_layers=1),
    "multimodal": lambda: transformers.Qwen3_5MoeConfig(
        text_config={**SIZES, "mtp_num_hidden_layers": 1, "rope_parameters": dict(ROPE)}, vision_config=TOWER
    ),
    "dense": lambda: transformers.Qwen3_5TextConfig(**DENSE, intermediate_size=384),
}
# A random drafter is almost never right, so vLLM is told how often to accept it.
SPECULATION = {
    "method": "mtp",
    "num_speculative_tokens": 2,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.67, 0.33],
}


@torch.no_grad()
def checkpoint(config, folder, device, seed=0, kind="bf16"):
    """Save a model whose layers all matter, with a drafter, as this `kind` of checkpoint.

    Returns the same model in fp32. With another seed every tensor differs, even those that start as a constant.
    """
    model, twin = random_model(config, seed), folder.with_name(f"{folder.name}-twin")
    for name, weight in model.named_parameters():
        if name.endswith("layernorm.weight"):
            weight.normal_(0, 0.2)
        elif seed and name.endswith(("norm.weight", "dt_bias")):
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(twin)
    tensors = load_file(twin / "model.safetensors")
    # transformers builds no drafter, so a copy of the attention layer becomes one.
    drafter = {
        re.sub(r".*layers\.3\.", "mtp.layers.0.", name): t.clone() for name, t in tensors.items() if "layers.3." in name
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        drafter[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN, dtype=torch.bfloat16)
    drafter["mtp.fc.weight"] = (torch.randn(HIDDEN, 2 * HIDDEN) / 32).bfloat16()
    save_file(tensors | drafter, twin / "model.safetensors")
    write_quantised(twin, folder, kind, WITH_PROJECTIONS if "fp8" in kind else ROUTED)
    return in_fp32(twin, device)
