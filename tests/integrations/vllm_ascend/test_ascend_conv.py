"""The `conv` part under vLLM Ascend's own delta-rule layer, with metadata from its own builder."""

from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ascend_layers import delta_layer, score
from helpers import assert_same
from vllm.config import SpeculativeConfig
from vllm.forward_context import override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm_ascend.attention import gdn
from vllm_ascend.attention.gdn_attn_builder import AscendGDNAttentionMetadataBuilder
from vllm_ascend.ops import kimi_kda

from tilestep.harness.families.conv import oracle
from tilestep.integrations.vllm import counts
from tilestep.integrations.vllm_ascend import conv

PREFILL, UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
# For each request: its new tokens, its earlier ones, its line and, if it has drafts, how many were accepted last time.
STEPS = {
    "prefill": ([(70, 0, 3, None), (2, 9, 5, None)], {PREFILL: 1}),
    "decode": ([(1, 5, 6, None), (1, 8, 2, None), (1, 3, 0, None)], {UPDATE: 1}),
    "mixed": ([(1, 5, 6, None), (9, 0, 1, None), (4, 7, 2, None)], {PREFILL: 1, UPDATE: 1}),
    "speculative": ([(3, 5, 6, 2), (3, 8, 2, 3), (2, 4, 1, 1)], {UPDATE: 1}),
    "speculative and prefill": ([(3, 5, 6, 3), (9, 4, 1, None)], {PREFILL: 1, UPDATE: 1}),
}


@pytest.fixture(autouse=True)
def no_recurrence(monkeypatch):
    """What follows the conv returns the q, k and v that it is given, so the layer's result is the conv's."""

    def joined(q, k, v, *state, **others):
        return torch.cat([each.flatten(-2) for each in (q, k, v)], -1)

    def prefill(initial_state, **others):
        return joined(**others), initial_state

    gates = lambda A_log, a, b, *others, **options: (a[None], b[None])  # noqa: E731
    monkeypatch.setattr(gdn, "DeviceOperator", SimpleNamespace(fused_gdn_gating=gates, fla_gdn_prefill=prefill))
    monkeypatch.setattr(gdn, "recurrent_gated_delta_rule", joined)
    monkeypatch.setattr(gdn, "l2norm_fwd", lambda x: x)
    monkeypatch.setattr(gdn, "gather_ssm_states", lambda states, indices, resumes: states[indices])
    monkeypatch.setattr(gdn, "scatter_ssm_states_", mock.Mock())


def metadata_of(engine, layer, requests):
    lengths, earlier, lines, accepted = zip(*requests, strict=True)
    ints = lambda values: torch.tensor(list(values), dtype=torch.int32)  # noqa: E731
    starts, totals = ints([0, *accumulate(lengths)]), ints(lengths) + ints(earlier)
    common = CommonAttentionMetadata(
        query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=totals, seq_lens_cpu_upper_bound=totals,
        num_reqs=len(requests), num_actual_tokens=sum(lengths), max_query_len=max(lengths), max_seq_len=256,
        block_table_tensor=ints(lines)[:, None].repeat(1, layer.num_spec + 1), slot_mapping=None,
        is_prefilling=torch.tensor([length > 1 and taken is None for length, _, _, taken in requests]),
    )  # fmt: skip
    spec = MambaSpec(block_size=256, shapes=layer.get_state_shape(), dtypes=layer.get_state_dtype())
    drafts = ints(-1 if taken is None else length - 1 for length, _, _, taken in requests)
    speculation = SpeculativeConfig(method="ngram", num_speculative_tokens=layer.num_spec) if layer.num_spec else None
    with mock.patch.object(engine, "speculative_config", speculation):
        builder = AscendGDNAttentionMetadataBuilder(spec, [layer.prefix], engine, torch.device("cpu"))
        return builder.build(0, common, *(ints(taken or 1 for taken in accepted), drafts) if speculation else ())


def expected(layer, x, requests):
    """The oracle's result and pool, one request at a time, from the weights as the checkpoint has them."""
    weight, bias, pool, results = layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.kv_cache[0].mT, []
    for tokens, (length, earlier, line, taken) in zip(x.split([each[0] for each in requests]), requests, strict=True):
        starts, lines = torch.tensor([0, length]), torch.tensor([line])
        if taken is None:
            y, pool = oracle.conv_prefill(
                tokens.t(), weight, bias, pool, starts, lines, torch.tensor([earlier > 0]), null_block_id=0
            )
        else:
            y, pool = oracle.conv_update(tokens, pool, weight, bias, "silu", lines, torch.tensor([taken]), starts, 3, 0)
        results.append(y.t() if taken is None else y)
    return torch.cat(results), pool.mT


def assert_gives_the_oracles_result(engine, layer, requests):
    tokens = sum(each[0] for each in requests)
    # As in Qwen3.5, x is a part of each row of the projection's result.
    x, gates = torch.randn(tokens, layer.conv_dim + 32).bfloat16()[:, : layer.conv_dim], torch.zeros(tokens, 2)
    (want, pool), out = expected(layer, x, requests), x.new_full(x.shape, torch.nan)
    with override_forward_context(SimpleNamespace(attn_metadata={layer.prefix: metadata_of(engine, layer, requests)})):
        layer._forward_core(x, gates, gates, out)
    torch.testing.assert_close(out.double(), want, rtol=torch.finfo(x.dtype).eps, atol=1e-5)
    assert_same(layer.kv_cache[0], pool)


@pytest.mark.parametrize(("key_dim", "biased"), [(16, False), (8, True)], ids=["heads first", "flat with a bias"])
@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step_gives_the_oracles_result(start, engine, warnings, step, key_dim, biased):
    finish, (requests, calls) = start("conv"), STEPS[step]
    layer = delta_layer(engine, key_dim, drafts=2 * ("speculative" in step), biased=biased)
    before = [pool.clone() for pool in layer.kv_cache]
    finish()
    assert_same(list(layer.kv_cache), before)
    assert_gives_the_oracles_result(engine, layer, requests)
    assert {name: score(name) for name in counts()} == {
        name: (served, 0) for name, served in ({"conv_layers": 1, PREFILL: 0, UPDATE: 0} | calls).items()
    }
    assert warnings() == []


def forgetting_the_state(right, x, state, *others, **keywords):
    return right(x, state.clone(), *others, **keywords)


def ignoring_rejections(right, *arguments, num_accepted_tokens, **keywords):
    ones = None if num_accepted_tokens is None else torch.ones_like(num_accepted_tokens)
    return right(*arguments, num_accepted_tokens=ones, **keywords)


@pytest.mark.parametrize("fault", [forgetting_the_state, ignoring_rejections])
def test_a_wrong_conv_is_left_to_the_engine(start, engine, warnings, monkeypatch, fault):
    right = conv.api.causal_conv1d_update
    monkeypatch.setattr(conv.api, UPDATE, lambda *arguments, **keywords: fault(right, *arguments, **keywords))
    finish, layer = start("conv"), delta_layer(engine, drafts=2)
    finish()
    assert "leaves the conv to vLLM: the self-check failed" in warnings()[0]
    assert_gives_the_oracles_result(engine, layer, STEPS["speculative and prefill"][0])
    assert score("conv_layers") == score(PREFILL) == score(UPDATE) == (0, 1)


def test_a_layer_that_was_not_checked_is_left_to_the_engine(start, engine):
    finish = start("conv")
    delta_layer(engine)
    finish()
    assert_gives_the_oracles_result(engine, delta_layer(engine, key_dim=32), STEPS["mixed"][0])
    assert score(PREFILL) == score(UPDATE) == (0, 1)


def test_a_call_with_another_argument_goes_to_the_engine(start, engine):
    finish, layer = start("conv"), delta_layer(engine)
    finish()
    ours = gdn.causal_conv1d_fn
    with mock.patch.object(
        gdn, PREFILL, lambda *arguments, **keywords: ours(*arguments, validate_data=True, **keywords)
    ):
        assert_gives_the_oracles_result(engine, layer, STEPS["prefill"][0])
    assert score(PREFILL) == (0, 1)


def test_other_models_keep_their_conv(start):
    stock = gdn.causal_conv1d_fn
    start("conv")
    assert gdn.causal_conv1d_fn is not stock and kimi_kda.causal_conv1d_fn is stock


def test_batch_invariance_leaves_the_conv_to_the_engine(start, engine, warnings, monkeypatch):
    finish = start("conv")
    delta_layer(engine)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    finish()
    assert score("conv_layers") == (0, 1) and "VLLM_BATCH_INVARIANT" in warnings()[0]
