"""The `rope` part on vLLM's own attention layer. Without a GPU, vLLM's Triton kernels run in the interpreter too."""

from types import SimpleNamespace

import pytest
import torch
from adapters.attention_layers import SIZE, attention_layer, worker_of
from adapters.moe_layers import ON_CPU, score
from vllm.forward_context import override_forward_context
from vllm.model_executor.models import qwen3_next

from tilestep.integrations.vllm import counts, rope
from tilestep.integrations.vllm.settings import Settings

MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
TOKENS = 5


@pytest.fixture(params=[{}, MROPE], ids=["one position", "three positions"])
def layer(request, start, engine, monkeypatch):
    start("rope")
    if ON_CPU:
        monkeypatch.setattr(rope, "_CHECKED_TOKENS", (3,))  # vLLM's kernel is slow in the interpreter.
    return attention_layer(engine, monkeypatch, **request.param)


def serve(layer, engine):
    rope.take_over(worker_of(layer, engine), Settings(backend="torch" if ON_CPU else "triton"))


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
        (lambda layer: setattr(layer.attn, "impl", SimpleNamespace()), "whose cache we do not know"),
        (lambda layer: setattr(layer, "use_fused_qk_norm_rope_gate", False), "a rotation of its own"),
        (lambda layer: setattr(layer.attn.impl, "do_kv_cache_update", lambda *_: None), "our cached heads differ"),
    ],
)
def test_what_we_cannot_follow_stays_with_vllm(layer, engine, change, reason):
    change(layer)
    serve(layer, engine)
    assert type(layer) is qwen3_next.Qwen3NextAttention
    assert [reason in given for given in counts()["rope_layers"]["reasons"]] == [True]
