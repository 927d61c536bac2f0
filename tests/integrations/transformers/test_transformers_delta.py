"""`patch` on Qwen's delta-rule layers, in both layouts."""

import copy
from contextlib import suppress

import pytest
import torch
from tiny_models import generated_logits, logits, prompts, tiny, transformers

from tilestep.integrations.transformers import patch

LAYER = "model.layers.0.linear_attn"
TOKENS = prompts(7, 2, 5)
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 12}


def qwen(kind="qwen3_next"):
    """A fresh layer forgets at once, and its norm's weights are all 1."""
    model = tiny(kind, **HEADS)
    layer = model.get_submodule(LAYER)
    with torch.no_grad():
        layer.A_log.uniform_(-4, 0), layer.dt_bias.normal_(), layer.norm.weight.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_moe_text", "qwen3_5_text"])
def test_a_layer_equals_transformers_own_and_leaves_the_same_cache(off_ascend, kind):
    model = qwen(kind).to(off_ascend.device)
    x = torch.randn(2, 72, 32, generator=torch.Generator().manual_seed(0)).to(off_ascend.device)

    @torch.no_grad()
    def in_pieces():
        cache = transformers.DynamicCache(config=model.config)
        pieces = [model.get_submodule(LAYER)(piece, cache) for piece in x.split([2, 1, 68, 1], 1)]
        kept = cache.layers[0]
        return (
            pieces,
            kept.conv_states[0][..., 1:],
            kept.recurrent_states[0],
            getattr(kept, "cumulative_length_linear", 0),
        )

    want = in_pieces()
    handle = patch(model, backend=off_ascend.backend)
    torch.testing.assert_close(in_pieces(), want, rtol=1e-4, atol=1e-5)
    assert handle.delta_layers == [LAYER] and handle.replaced[LAYER] == "conv"
    assert handle.calls["conv"] == handle.delta_calls["delta"] == 4 and not handle.deltas_handed_back


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_moe_text"])
def test_generation_with_left_padding_keeps_its_logits(kind, cache):
    model = qwen(kind)
    want = generated_logits(model, TOKENS, 6, cache_implementation=cache)
    handle = patch(model)
    torch.testing.assert_close(generated_logits(model, TOKENS, 6, cache_implementation=cache), want)
    assert handle.delta_calls["delta"] == 6


@pytest.mark.interpreter
def test_on_ascend_we_take_the_decodes_and_the_prefills_conv():
    model = qwen()
    want = generated_logits(model, prompts(3), 3)
    handle = patch(model, backend="ascend")
    torch.testing.assert_close(generated_logits(model, prompts(3), 3), want)
    assert (handle.calls["conv"], handle.delta_calls["delta"]) == (3, 2)
    assert ["does not serve gated_delta_fn" in reason for reason in handle.deltas_handed_back] == [True]


def record_past(model):
    cache = transformers.DynamicCache(config=model.config)
    cache.layers[0].activate_past_recording()
    with torch.no_grad():
        return model(TOKENS, past_key_values=cache, use_cache=True).logits


def with_a_hook(model):
    with model.get_submodule(LAYER).norm.register_forward_hook(lambda module, given, result: 2 * result):
        return logits(model)


def with_another_norm(model):
    class Ungated(torch.nn.Module):
        def forward(self, hidden_states, gate):
            return hidden_states

    model.get_submodule(LAYER).norm = Ungated()
    return logits(model)


@pytest.mark.parametrize(
    ("run", "reason"),
    [(record_past, "records past"), (with_a_hook, "has a hook"), (with_another_norm, "was replaced")],
)
def test_a_call_that_needs_the_stock_layer_still_gets_our_conv(run, reason):
    model = qwen()
    want = run(copy.deepcopy(model))
    handle = patch(model)
    torch.testing.assert_close(run(model), want)
    assert (handle.calls["conv"], handle.delta_calls["delta"]) == (1, 0)
    assert [reason in given for given in handle.deltas_handed_back] == [True]


def test_packed_sequences_are_left_to_transformers():
    model = qwen()
    handle = patch(model)
    with torch.no_grad(), suppress(ValueError):  # Later releases refuse them on a CPU.
        model.get_submodule(LAYER)(torch.ones(1, 4, 32), cu_seq_lens_q=torch.tensor([0, 1, 4]))
    assert handle.deltas_handed_back == {"its sequences are packed": 1}


def test_a_layer_compiles_whole():
    model, x = qwen(), torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        want = model.get_submodule(LAYER)(x)
        patch(model)
        torch.testing.assert_close(
            torch.compile(model.get_submodule(LAYER), fullgraph=True, backend="aot_eager")(x), want
        )
