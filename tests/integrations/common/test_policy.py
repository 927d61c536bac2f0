"""The policy's answers for cards that are not here. The plugin's tests ask it about vLLM's own layers."""

from dataclasses import replace

import pytest
import torch

from tilestep._runtime.target import Target
from tilestep.formats import FORMATS
from tilestep.formats.int4 import Int4
from tilestep.integrations.common import policy
from tilestep.integrations.common.layers import (
    AttentionLayer,
    BlockLayer,
    ConvLayer,
    CopiedLayer,
    DecoderLayer,
    ExchangeLayer,
    ExpertsLayer,
    MixerLayer,
    MovedSharedLayer,
    NormedBlockLayer,
)
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS, Card, Policy, require_room_for_copies
from tilestep.recurrent.gated_delta.heads import Heads

H100, A100, T4 = (Card("cuda", Target("card", "cuda", arch, 132, 232448)) for arch in (90, 80, 75))
MI300, CPU = Card("rocm", Target("card", "hip", "gfx942", 304, 65536), has_fnuz_fp8=True), Card("cpu")
# The layers of Qwen3.5-35B-A3B in FP8.
EXPERTS = ExpertsLayer(
    format=FORMATS["fp8_block"], dtype=torch.bfloat16, hidden_size=2048, intermediate_size=512, num_experts=256,
    num_local_experts=256, top_k=8, max_tokens=8192,
)  # fmt: skip
MIXER = MixerLayer(heads=Heads(16, 32, 128, 128, 1e-6, "silu", False, False), conv_width=4)
DECODER = DecoderLayer(has_experts=True)
MODEL = [EXPERTS, BlockLayer(shared_format=EXPERTS.format), MIXER, DECODER, ConvLayer()]
INT4, BF16 = replace(EXPERTS, format=Int4(128)), replace(EXPERTS, format=FORMATS["float"])
FEW_HEADS = replace(MIXER, heads=MIXER.heads._replace(num_k_heads=2, num_v_heads=8), shares_steps=True)
DENSE, SHARDED = DecoderLayer(has_experts=False), replace(DECODER, tensor_parallel_size=8)
NVFP4 = replace(EXPERTS, format=FORMATS["nvfp4"])


def refusal(layer, card=H100, tokens=1, **settings):
    return Policy(engine="vLLM", card=card, **settings).refusal(layer, tokens)


@pytest.mark.parametrize(
    "layer", [*MODEL, INT4, NVFP4, BF16, DENSE, SHARDED, FEW_HEADS, CopiedLayer(), ExchangeLayer(graph_tokens=512)]
)
def test_the_measured_layers_are_served_unasked_unless_the_engine_has_an_obstacle(layer):
    assert refusal(layer) is None
    assert refusal(replace(layer, obstacle="LoRA is on"), force=True) == "LoRA is on"


@pytest.mark.parametrize(
    ("layer", "card", "reason"),
    [
        (INT4, A100, "TILESTEP_VLLM_BACKEND=triton"),
        (replace(INT4, num_local_experts=128), H100, "TILESTEP_VLLM_BACKEND=triton"),
        (NVFP4, A100, "TILESTEP_VLLM_BACKEND=triton"),
        (replace(NVFP4, hidden_size=4096), H100, "TILESTEP_VLLM_BACKEND=triton"),
        (MovedSharedLayer(quant_method="fp8"), A100, "TILESTEP_VLLM_BACKEND=triton"),
        (MovedSharedLayer(quant_method="awq"), H100, "TILESTEP_VLLM_BACKEND=triton"),
        (CopiedLayer(), A100, "TILESTEP_VLLM_BACKEND=triton"),
        *((replace(layer, is_compiled=True), H100, "TILESTEP_VLLM_BACKEND=triton") for layer in (DENSE, SHARDED)),
        (EXPERTS, CPU, "TILESTEP_VLLM_BACKEND=torch"),
        (BF16, CPU, "float experts are faster"),
        (replace(BF16, dtype=torch.float32), H100, "matrix units"),
        (BlockLayer(), CPU, "TILESTEP_VLLM_BACKEND=torch"),
        (replace(MIXER, heads=MIXER.heads._replace(num_v_heads=16)), H100, "TILESTEP_VLLM_BACKEND=triton"),
        (DECODER, MI300, "TILESTEP_VLLM_BACKEND=triton"),
    ],
)
def test_what_is_not_known_to_gain_is_served_only_when_forced(layer, card, reason):
    assert reason in refusal(layer, card)
    assert refusal(layer, card, force=True) is None


@pytest.mark.parametrize(
    ("layer", "card", "reason"),
    [
        (EXPERTS, MI300, "e4m3fnuz"),
        (replace(EXPERTS, format=FORMATS["int8"]), T4, "need sm_80"),
        (replace(EXPERTS, top_k=99), H100, "top-k is 99"),
        (replace(EXPERTS, num_local_experts=0), H100, "size limits"),
        (replace(EXPERTS, weight_only=True), A100, "TILESTEP_VLLM_FORCE_W8A8=1"),
        (replace(MIXER, conv_width=9), H100, "width is 9"),
        (ExchangeLayer(graph_tokens=10**6), H100, "graphs of over"),
    ],
)
def test_forcing_does_not_serve_what_would_be_wrong(layer, card, reason):
    assert reason in refusal(layer, card, force=True) == refusal(layer, card)


@pytest.mark.parametrize("layer", [DENSE, NVFP4])
def test_some_layers_are_served_unasked_only_in_the_engine_that_they_were_timed_in(layer):
    assert "TILESTEP_SGLANG_BACKEND=triton" in Policy(engine="SGLang", card=H100).refusal(layer)
    assert Policy(engine="SGLang", card=H100).refusal(DECODER) is None


def test_a_dense_model_leaves_its_matmuls_to_the_engine_sooner_and_keeps_our_norms():
    projects = Policy(engine="vLLM", card=H100).projects
    assert [projects(layer, n) for layer in (DENSE, DECODER) for n in (32, 33, 65)] == [1, 0, 0, 1, 1, 0]
    assert refusal(DENSE, tokens=MAX_PROJECTED_TOKENS) is None


def test_with_few_heads_only_long_prompts_are_left_to_an_engine_that_can_take_them():
    loss, most = Policy(engine="vLLM", card=H100).prompt_loss, policy.MAX_FEW_HEADS_PROMPT
    assert "so few heads" in loss(FEW_HEADS, most + 1, True)
    assert not loss(FEW_HEADS, most, True) and not loss(FEW_HEADS, most + 1, False)
    assert not loss(replace(MIXER, shares_steps=True), most + 1, True)
    alone = replace(FEW_HEADS, shares_steps=False)
    assert not loss(alone, most + 1, True) and refusal(alone)


def test_the_copies_of_the_27b_fit_a_card_of_80_gb_and_not_one_of_40():
    weights, copies = 18 * 10**9, 12.5 * 10**9
    require_room_for_copies(copies, 0.9 * 80 * 2**30 - weights, 20 * 10**9)
    with pytest.raises(ValueError, match="over 33% of the memory"):
        require_room_for_copies(copies, 0.9 * 40 * 2**30 - weights, 0)


def test_copies_never_take_what_the_engine_needs_to_start():
    require_room_for_copies(10, 60, 50)
    with pytest.raises(ValueError, match="too small for --max-num-seqs"):
        require_room_for_copies(10, 60, 51)


def test_activations_are_quantised_against_the_checkpoint_only_on_request():
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "none"}
    layer = replace(EXPERTS, quantization_config=config, prefixes=("model.layers.0.mlp.experts",))
    assert "W8A16" in refusal(layer) and refusal(layer, force_w8a8=True) is None


def test_experts_for_which_the_engine_has_no_kernel_are_served_unasked():
    assert refusal(replace(INT4, engine_has_kernel=False), A100) is None


def test_a_large_step_keeps_the_engines_matmuls_and_our_other_parts():
    assert refusal(DECODER, tokens=MAX_PROJECTED_TOKENS) is None
    assert [layer for layer in MODEL if refusal(layer, tokens=MAX_PROJECTED_TOKENS + 1, force=True)] == [DECODER]


def test_a_block_leaves_its_norm_to_the_engine_in_steps_of_middling_size():
    assert [bool(refusal(NormedBlockLayer(), tokens=n)) for n in (64, 65, 1024, 1025)] == [False, True, True, False]
    assert refusal(NormedBlockLayer(), tokens=128, force=True) is None


def test_the_engines_promises_are_kept():
    assert all(refusal(layer, force=True, batch_invariant="SAME").startswith("SAME is set") for layer in MODEL)
    assert refusal(replace(EXPERTS, format=FORMATS["int8"]), batch_invariant="SAME") is None
    assert [layer for layer in MODEL if not refusal(layer, strict_scheme="STRICT")] == [MIXER, ConvLayer()]


def test_our_attention_serves_unasked_only_where_it_was_measured_as_faster():
    layer, hopper = AttentionLayer(head_size=256, kv_heads=2, group=8, step_tokens=4), Policy(engine="vLLM", card=H100)
    forced = replace(hopper, force=True)
    assert hopper.refusal(layer) is None and "not known to be faster" in replace(hopper, card=A100).refusal(layer)
    for other in (replace(layer, head_size=128), replace(layer, step_tokens=5)):
        assert hopper.refusal(other) and forced.refusal(other) is None
    assert "expected 1 to 64" in forced.refusal(replace(layer, step_tokens=9))
    assert "INVARIANT is set" in replace(forced, batch_invariant="INVARIANT").refusal(layer)
    steps = [(256, True, 1280), (32, False, 1344), (33, False, 1344), (1, True, 16), (257, True, 1280)]
    assert [hopper.attends(layer, *step) for step in steps] == [True, True, False, False, False]
    assert [forced.attends(layer, *step) for step in steps] == [True, True, True, True, False]
