"""The `attention` part on vLLM's own attention layer. On a CPU, our oracle stands in for FlashAttention's kernel."""

import pytest
import torch
from adapters.attention_layers import SIZE, attention_layer, worker_of
from adapters.moe_layers import ON_CPU, score
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends import flash_attn

from tilestep.harness.families.attention import oracle
from tilestep.harness.families.attention.cases import AttentionCase
from tilestep.integrations.vllm import attention, counts
from tilestep.integrations.vllm.settings import Settings


def flash_attention(q, k, v, out, block_table, seqused_k, cu_seqlens_q, softmax_scale, **rest):
    cache = torch.cat([k, v], 3).transpose(1, 2)
    result = oracle.decode_attention(q.flatten(1), cache, block_table, seqused_k, cu_seqlens_q, scale=softmax_scale)
    out.copy_(result.view_as(out))


@pytest.fixture
def layer(start, engine, monkeypatch):
    start("attention")
    return attention_layer(engine, monkeypatch)


@pytest.fixture
def served(layer, engine, monkeypatch):
    """Returns a function that offers us the layer, in an engine with two drafts."""
    monkeypatch.setattr(type(engine), "uniform_decode_query_len", 3)
    monkeypatch.setattr(engine.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL_AND_PIECEWISE)
    if ON_CPU:
        monkeypatch.setattr(flash_attn, "_FA4_DENSE_ATTENTION_KERNEL", flash_attention)
        plain = dict.fromkeys(("alibi_slopes", "sinks", "logits_soft_cap", "supports_quant_query_input"))
        vars(layer.attn.impl).update(
            plain, scale=0.2, sliding_window=(-1, -1), vllm_flash_attn_version=3, num_kv_heads=2, dcp_world_size=1
        )

    def offer():
        attention.take_over(worker_of(layer, engine), Settings(backend="torch" if ON_CPU else "triton"))
        return layer.attn

    return offer


def assert_right(attn, new):
    """One step through the layer's implementation, with a row of padding."""
    case = AttentionCase("", (300, 6), 4, 2, SIZE, 272, new, scale=attn.impl.scale)
    given = case.arguments(attn._k_scale.device)
    step = flash_attn.FlashAttentionMetadata(
        case.tokens, max(new), given["query_start_loc"], 300, given["seq_lens"], given["block_table"], None
    )
    query = torch.cat([given["q"], given["q"][:1]]).view(-1, 4, SIZE)
    output, cache = torch.empty_like(query), given["kv_cache"].nan_to_num()
    attn.impl.forward(attn, query, None, None, cache, step, output=output, output_scale=None)
    case.compare(given, output[:-1], case.expected(given))


def test_decode_and_verify_steps_are_ours_and_the_others_vllms(served, engine):
    attn = served()
    assert score("attention_layers") == (1, 0), counts()
    for new in ((1,), (3,), (2, 1)):
        assert_right(attn, new)
    assert_right(attn, (4, 1))
    engine.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    assert_right(attn, (1,))
    assert score("decode_attention") == (3, 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sliding_window": (7, 0)}, "a window"),
        ({"logits_soft_cap": 30.0}, "a cap"),
        ({"forward": lambda *given: given[-1].zero_()}, "our attention differs"),
    ],
)
def test_what_we_cannot_follow_stays_with_vllm(served, layer, change, reason):
    vars(layer.attn.impl).update(change)
    assert type(served().impl) is flash_attn.FlashAttentionImpl
    assert [reason in given for given in counts()["attention_layers"]["reasons"]] == [True]
