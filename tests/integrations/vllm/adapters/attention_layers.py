"""vLLM's own attention layer of Qwen3.5, with FlashAttention's Python also on a CPU."""

from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from adapters.moe_layers import ON_CPU
from vllm.model_executor.models import qwen3_next
from vllm.v1.attention.backends import flash_attn

SIZE = 64


def store(keys, values, key_cache, value_cache, slots, *scales):
    """What vLLM's CUDA kernel does with the views that its Python gives it."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = keys[token], values[token]


def attention_layer(engine, monkeypatch, **rotation):
    parameters = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, **rotation}
    config = transformers.Qwen3NextConfig(
        hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=SIZE, max_position_embeddings=1024
    )
    config.rope_parameters = parameters
    monkeypatch.setattr(engine, "model_config", mock.MagicMock(dtype=torch.bfloat16, is_mm_prefix_lm=False))
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer = qwen3_next.Qwen3NextAttention(config, prefix="model.layers.0.self_attn").requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)
    for norm in (layer.q_norm, layer.k_norm):
        norm.weight.normal_(std=0.3)
    layer.use_fused_qk_norm_rope_gate = layer.use_fused_output_gate = True
    if ON_CPU:
        monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", store, raising=False)
        layer.attn.impl = object.__new__(flash_attn.FlashAttentionImpl)
        vars(layer.attn.impl).update(attn_type="decoder", head_size=SIZE, kv_cache_dtype="auto")
    return layer


def worker_of(layer, engine):
    runner = SimpleNamespace(get_model=lambda: layer, get_draft_model=lambda: None)
    return SimpleNamespace(model_runner=runner, vllm_config=engine)
