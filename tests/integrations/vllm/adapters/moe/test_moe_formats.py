"""Published checkpoints, through vLLM's own layers and loaders, against float64."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters.moe_layers import (
    DEVICE,
    EXPERTS,
    FUNCTIONS,
    GATED,
    ON_CPU,
    UNGATED,
    assert_close,
    batch,
    build,
    forward,
    load,
    score,
    written,
)
from adapters.published import CHECKPOINTS
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.models import gpt_oss

BY_EXPERT = [kind for kind in CHECKPOINTS if kind != "mxfp4"]  # gpt-oss stacks its experts.
REPACKED = ["fp8 by tensor", "compressed int4 with zeros", "gptq", "awq", "moe_wna16 gptq with zeros", "nvfp4"]


@pytest.fixture(autouse=True)
def plugin(start):
    start("moe", backend="torch" if ON_CPU else "triton")


def assert_runs(engine, layer, checkpoint, kind, activation="silu"):
    x, logits, ids, factors = batch(checkpoint.weights["up_proj"].shape[2])
    assert_close(forward(engine, layer, x, logits), checkpoint.result(x, ids, factors, activation), kind)


def addresses(layer):
    return {name: tensor.data_ptr() for name, tensor in layer.routed_experts.named_parameters()}


@pytest.mark.parametrize("kind", BY_EXPERT)
def test_a_checkpoint_gives_what_its_tensors_stand_for(engine, kind):
    checkpoint = written(kind, intermediate=384)
    layer = load(build(engine, kind, intermediate=384), checkpoint)
    assert_runs(engine, layer, checkpoint, kind)
    assert (score("moe_layers"), score("fused_moe")) == ((1, 0), (1, 0))
    gate, up, down = (checkpoint.weights[name].float() for name in GATED)
    held = layer.routed_experts.quant_method._tilestep.weights(layer.routed_experts).to("cpu")
    torch.testing.assert_close(held.dequantize(), (torch.cat([gate, up], 1), down), rtol=1e-6, atol=0)


def test_a_4_bit_model_may_keep_a_layer_in_bf16(engine):
    """Published ones keep their draft layer so."""
    config = CHECKPOINTS["compressed int4"][1] | {"ignore": [r"re:model\.layers\.1\..*"]}
    for kind in ("compressed int4", "bf16"):
        checkpoint = written(kind)
        assert_runs(engine, load(build(engine, "compressed int4", config=config), checkpoint), checkpoint, kind)
    assert (score("moe_layers"), score("fused_moe")) == ((2, 0), (2, 0))


@pytest.mark.parametrize("kind", BY_EXPERT)
def test_the_weights_stay_in_the_memory_that_vllm_loaded_them_into(engine, kind):
    layer = build(engine, kind)
    before = addresses(layer)
    after = addresses(load(layer, written(kind)))
    moved = {name.partition("_")[2] for name in before if after[name] != before[name]}
    # Only zero points, which become bytes, and scales that were one number need more room.
    grows = {"weight_zero_point", "qzeros", "weight_scale_2", "weight_global_scale"}
    assert after.keys() == before.keys()
    assert moved <= grows | ({"weight_scale"} if kind.endswith(("by tensor", "modelopt fp8")) else set())
    # To balance experts between ranks, vLLM moves rows of these.
    assert all(len(tensor) == EXPERTS for tensor in layer.routed_experts.get_expert_weights())


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize(("kind", "intermediate"), [*((kind, 128) for kind in REPACKED), ("nvfp4", 48)])
def test_a_reload_refills_the_same_addresses(engine, kind, intermediate, mode):
    layer = build(engine, kind, intermediate=intermediate)
    experts, model = layer.routed_experts, SimpleNamespace(dtype=torch.bfloat16, quantization=None)
    holder = torch.nn.Sequential(experts)
    (direct.record_checkpoint_layout if mode == "direct" else reload.record_metadata_for_reloading)(holder)
    before = addresses(load(layer, written(kind, intermediate=intermediate)))
    for _ in range(2):
        for tensor in experts.parameters():  # The deeper kind of sleep keeps the addresses and loses the contents.
            tensor.data.view(torch.uint8).fill_(255)
        checkpoint = written(kind, intermediate=intermediate)
        reload.start_reload(holder)
        assert list(experts.load_weights(checkpoint.tensors.items()))
        with mock.patch("vllm.model_executor.model_loader.utils.maybe_retie_word_embeddings"):
            reload.finish_reload(holder, model, DEVICE)
        assert addresses(layer) == before
        assert_runs(engine, layer, checkpoint, kind)


def on_rank(rank, ranks):
    """Layers that are built in this context take one rank's part under tensor parallelism."""
    make = FusedMoEParallelConfig.make

    def sharded(*arguments, **keywords):
        config = make(*arguments, **keywords)
        config.tp_size, config.tp_rank = ranks, rank
        return config

    return mock.patch.object(FusedMoEParallelConfig, "make", sharded)


def part_of(layer, x, ids, factors):
    """What a rank has before the all-reduce."""
    return layer.routed_experts.quant_method.apply(layer.routed_experts, x, factors, ids, None, None).double()


@pytest.mark.parametrize(
    ("kind", "ranks", "format"),
    [
        ("fp8 by block", 2, "fp8_block 64 64"),
        ("fp8 by block", 4, "fp8_block 32 32"),
        ("fp8 by tensor", 2, "fp8"),
        ("compressed int4 with zeros", 2, "int4 32 1"),
        ("awq", 2, "int4 64 1"),
        ("gptq by row", 2, "int4 -1 0"),
        ("gptq", 4, "int4 32 0"),  # The groups do not divide 96, so vLLM turns to moe_wna16, which halves them.
        ("nvfp4", 8, "nvfp4"),  # Rows of 48 inputs are padded to 64.
    ],
)
def test_the_ranks_of_tensor_parallelism_add_up(engine, kind, ranks, format):
    checkpoint, (x, _, ids, factors), total = written(kind, intermediate=384), batch(), 0
    for rank in range(ranks):
        with on_rank(rank, ranks):
            layer = load(build(engine, kind, intermediate=384), checkpoint)
        assert layer.routed_experts.quant_method._tilestep.layout.format.key == format
        total += part_of(layer, x, ids, factors)
    assert_close(total, checkpoint.result(x, ids, factors), kind)


@pytest.mark.parametrize("kind", ["bf16", "int8"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", *(f"{name}_no_mul" for name in FUNCTIONS)])
def test_other_activations_with_biases(engine, kind, activation):
    checkpoint = written(kind, names=UNGATED if activation.endswith("_no_mul") else GATED, biased=True)
    layer = load(build(engine, kind, activation=activation, has_bias=True), checkpoint)
    assert_runs(engine, layer, checkpoint, kind, activation)


@pytest.mark.parametrize("kind", ["bf16", "modelopt fp8", "fp8 by block", "nvfp4", "compressed int4", "awq"])
def test_nemotron_hs_ungated_experts(engine, kind):
    checkpoint = written(kind, names=UNGATED)
    layer = load(build(engine, kind, activation="relu2_no_mul"), checkpoint)
    assert_runs(engine, layer, checkpoint, kind, "relu2_no_mul")


@pytest.mark.parametrize(("kind", "declared"), [("fp8 by block", True), ("compressed int4", True), ("gptq", False)])
def test_biases_of_quantised_experts(engine, kind, declared):
    checkpoint = written(kind, biased=True)
    assert_runs(engine, load(build(engine, kind, has_bias=declared), checkpoint), checkpoint, kind)


def load_gpt_oss(layer, checkpoint, kind):
    """As gpt-oss stores them, with gate and up rows alternating, through that model's own loader of one expert."""
    experts = layer.routed_experts
    parts = {"blocks": "weight", "scales": "weight_scale"} if kind == "mxfp4" else {"weight": "weight"}
    parts["bias"] = "bias"
    for expert in range(EXPERTS):
        for part, name in parts.items():
            gate, up, down = (checkpoint.tensors[f"{expert}.{projection}.{part}"] for projection in GATED)
            for projection, tensor in {"w13": torch.stack([gate, up], 1).flatten(0, 1), "w2": down}.items():
                parameter, stored = f"{projection}_{name}", tensor.t() if part == "weight" else tensor
                experts.weight_loader(getattr(experts, parameter), stored, parameter, f"gpt_oss_{projection}", expert)
    experts.quant_method.process_weights_after_loading(experts)
    return layer


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_gpt_oss(engine, kind, ranks):
    """vLLM pads MXFP4's 160 to 192, and a rank's 80 to 128. The gain takes some values beyond the limit of 7."""
    options = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": gpt_oss.GptOssRoutedExperts}
    checkpoint, (x, _, ids, factors), total = written(kind, 256, 160, biased=True, gain=4), batch(), 0
    for rank in range(ranks):
        with on_rank(rank, ranks):
            layer = load_gpt_oss(build(engine, kind, 256, 160, **options), checkpoint, kind)
        total += part_of(layer, x, ids, factors)
    assert_close(total, checkpoint.result(x, ids, factors, "swigluoai"), kind)
    if ranks == 1:
        assert_runs(engine, layer, checkpoint, kind, "swigluoai")
