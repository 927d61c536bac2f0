"""The `rope` part on vLLM's own attention layer. Without a GPU, vLLM's Triton kernels run in the interpreter too."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from adapters.moe_layers import ON_CPU, score
from vllm.forward_context import override_forward_context
from vllm.model_executor.models import qwen3_next
from vllm.v1.attention.backends import flash_attn

from tilestep.integrations.vllm import counts, rope
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings

MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
TOKENS, SIZE = 5, 64


def store(keys, values, key_cache, value_cache, slots, *scales):
    """What vLLM's CUDA kernel does with the views that its Python gives it."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = keys[token], values[token]


@pytest.fixture(params=[{}, MROPE], ids=["one position", "three positions"])
def layer(request, start, engine, monkeypatch):
    start("rope")
    parameters = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, **request.param}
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
        monkeypatch.setattr(rope, "_CHECKED_TOKENS", (3,))  # vLLM's kernel is slow in the interpreter.
        monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", store, raising=False)
        layer.attn.impl = object.__new__(flash_attn.FlashAttentionImpl)
        vars(layer.attn.impl).update(attn_type="decoder", head_size=SIZE, kv_cache_dtype="auto")
    return layer


def serve(layer, engine):
    tally.attempt("rope_layers", lambda: rope.serve(layer, engine, Settings(backend="torch" if ON_CPU else "triton")))


def step(layer, slots):
    random = torch.Generator(slots.device).manual_seed(0)
    qkv = torch.randn(TOKENS, 12 * SIZE, generator=random).bfloat16()
    layer.attn.kv_cache = qkv.new_zeros(3, 2, 16, 2 * SIZE)
    with override_forward_context(SimpleNamespace(slot_mapping={layer.attn.layer_name: slots} if len(slots) else {})):
        return layer._project_qkv_gate(qkv, torch.arange(3 * TOKENS).view(3, TOKENS) * 9)


def test_the_layer_gets_vllms_queries_and_gates_and_its_cache_is_written(layer, engine):
    slots = torch.tensor([17, -1, 40, 3])
    q, k, v, gate = step(layer, slots)
    want = layer.attn.kv_cache
    layer.attn.impl.do_kv_cache_update(layer.attn, k.view(-1, 2, SIZE), v.view(-1, 2, SIZE), want, slots)
    serve(layer, engine)
    assert score("rope_layers") == (1, 0), counts()
    ours = step(layer, slots)
    assert ours[1:3] == (None, None) and ours[3].is_contiguous() and want.any()
    torch.testing.assert_close((ours[0], ours[3], layer.attn.kv_cache), (q, gate, want), rtol=2**-6, atol=2**-5)
    assert step(layer, slots[:0])[1] is not None  # The profiling run is vLLM's.
    assert score("qk_norm_rope") == (1, 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: setattr(layer.attn, "kv_cache_dtype", "fp8"), "its cache is quantised"),
        (lambda layer: setattr(layer.attn, "impl", SimpleNamespace()), "whose cache we do not write"),
        (lambda layer: setattr(layer, "use_fused_qk_norm_rope_gate", False), "a rotation of its own"),
        (lambda layer: setattr(layer.attn.impl, "do_kv_cache_update", lambda *_: None), "our cached heads differ"),
    ],
)
def test_what_we_cannot_follow_stays_with_vllm(layer, engine, change, reason):
    change(layer)
    serve(layer, engine)
    assert type(layer) is qwen3_next.Qwen3NextAttention
    assert [reason in given for given in counts()["rope_layers"]["reasons"]] == [True]
