"""The `moe` part in vLLM Ascend's own MoE layer, from its loader and its router to its result."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ascend_layers import EXPERTS, HIDDEN, TOP_K, load_experts, moe_layer, score
from helpers import assert_same
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.qwen3_next import Qwen3NextMLP
from vllm_ascend.ascend_config import get_ascend_config

from tilestep import ExpertWeights
from tilestep.harness.families.moe import oracle
from tilestep.harness.families.moe.cases import require_close_tokens
from tilestep.integrations.common import experts as common_experts


def assert_gives_the_oracles_result(engine, layer, weights, tokens=9, shared=None):
    x, logits = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), torch.randn(tokens, EXPERTS)
    chosen, ids = logits.topk(TOP_K)
    with set_forward_context({}, engine, num_tokens=tokens):
        got = layer(x.clone(), logits)
    require_close_tokens(got, oracle.moe(x, weights, ids, chosen.softmax(1), shared=shared)[0], "int8")


def test_the_layers_give_the_oracles_results_after_one_self_check(start, engine, warnings, caplog):
    finish = start("moe")
    layers = {layer: load_experts(layer) for layer in (moe_layer(engine), moe_layer(engine))}
    finish()
    for (layer, weights), tokens in zip(layers.items(), (1, 70), strict=True):
        assert_same(layer.routed_experts.w13_weight.data, weights.w13)
        assert_gives_the_oracles_result(engine, layer, weights, tokens)
    assert score("moe_layers") == (2, 0) and score("fused_moe") == (2, 0) and warnings() == []
    assert caplog.text.count("self-check passed for the experts") == 1


def test_the_engine_adds_its_shared_expert_to_our_result(start, engine, monkeypatch):
    monkeypatch.setattr(torch.ops.vllm, "unquantized_gemm", torch.nn.functional.linear)  # It is for the NPU alone.
    finish = start("moe")
    shared = Qwen3NextMLP(HIDDEN, 32, "silu", reduce_results=False).bfloat16().requires_grad_(False)
    w13, w2 = (projection.weight.normal_(std=0.2)[None] for projection in (shared.gate_up_proj, shared.down_proj))
    layer = moe_layer(engine, shared_experts=shared)
    weights = load_experts(layer)
    finish()
    assert_gives_the_oracles_result(engine, layer, weights, shared=ExpertWeights(w13, w2))
    assert score("fused_moe") == (1, 0)


def swapping_the_routes(right, *, topk_ids, **others):
    return right(topk_ids=topk_ids.flip(1), **others)


def with_a_nan_in_a_prefill(right, **arguments):
    out = right(**arguments)
    out[100:101, 3] = torch.nan
    return out


def failing_to_compile(right, **arguments):
    raise RuntimeError("ub overflow")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (swapping_the_routes, "% in a decode"),
        (with_a_nan_in_a_prefill, "nan% in a prefill"),
        (failing_to_compile, "ub"),
    ],
)
def test_wrong_experts_are_left_to_the_engine_in_its_own_layout(start, engine, warnings, monkeypatch, fault, words):
    right = common_experts.fused_moe
    monkeypatch.setattr(common_experts, "fused_moe", lambda **arguments: fault(right, **arguments))
    monkeypatch.setattr(common_experts, "plan_size_classes", mock.Mock())
    finish, layer = start("moe"), moe_layer(engine)
    weights = load_experts(layer)
    finish()
    assert "leaves the experts to vLLM: the self-check" in warnings()[0] and words in warnings()[0]
    assert_gives_the_oracles_result(engine, layer, weights)
    assert score("moe_layers") == (0, 1) and score("fused_moe") == (0, 0)


OBSTACLES = {
    "a limit": lambda engine, experts: (experts.moe_config, "swiglu_limit", 10.0),
    "biases": lambda engine, experts: (experts.moe_config, "has_bias", True),
    "applies to its input": lambda engine, experts: (experts, "apply_router_weight_on_input", True),
    "expert parallelism": lambda engine, experts: (experts.moe_config.moe_parallel_config, "ep_size", 2),
    "its exchanges": lambda engine, experts: (engine.parallel_config, "enable_eplb", True),
    "context parallelism": lambda engine, experts: (experts.moe_config.moe_parallel_config, "pcp_size", 2),
    "under sequence": lambda engine, experts: (experts.moe_config.moe_parallel_config, "sp_size", 2),
    "LoRA": lambda engine, experts: (experts.moe_config, "is_lora_enabled", True),
    "among the routed": lambda engine, experts: (experts, "mix_placement", True),
    "multistream": lambda engine, experts: (get_ascend_config(), "multistream_overlap_shared_expert", True),
    "xlite": lambda engine, experts: (get_ascend_config().xlite_graph_config, "enabled", True),
    "netloader": lambda engine, experts: (engine.load_config, "load_format", "netloader"),
    "a transfer": lambda engine, experts: (engine, "weight_transfer_config", SimpleNamespace()),
    "offloaded": lambda engine, experts: (engine.offload_config.prefetch, "offload_group_size", 2),
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_a_feature_that_we_cannot_follow_leaves_the_layer_to_the_engine(start, engine, warnings, words):
    finish, layer = start("moe"), moe_layer(engine)
    with mock.patch.object(*OBSTACLES[words](engine, layer.routed_experts)):
        weights = load_experts(layer)
    finish()
    assert score("moe_layers") == (0, 1) and words in warnings()[0]
    assert_gives_the_oracles_result(engine, layer, weights)


def test_other_activations_and_formats_are_counted_as_the_engines(start, engine, warnings):
    finish = start("moe")
    load_experts(moe_layer(engine, activation="gelu"))
    moe_layer(engine, quant_config=None)
    finish()
    assert score("moe_layers") == (0, 2) and "is gelu" in warnings()[0] and "not W8A8" in warnings()[0]


def test_a_reload_keeps_our_layout_and_refuses_the_engines(start, engine, rank):
    finish, layer = start("moe"), moe_layer(engine)
    load_experts(layer)
    finish()
    reload = rank.worker.model_runner.reload_weights = mock.Mock()
    with pytest.raises(ValueError, match="take moe out of TILESTEP_VLLM"):
        rank.reload_weights(is_checkpoint_format=False)
    rank.reload_weights(weights_path="new")
    reload.assert_called_once_with(weights_path="new")
    assert_gives_the_oracles_result(engine, layer, load_experts(layer))
    assert score("fused_moe") == (1, 0)
