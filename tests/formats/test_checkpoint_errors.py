"""What `from_checkpoint` cannot serve is refused by name."""

import pytest
import torch
from layers import written_layer

from tilestep import ExpertWeights

E4M3 = torch.float8_e4m3fn
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def layer(**makers):
    """Each of a projection's tensors is made from its N and K."""
    return written_layer(lambda w: ({part: make(*w.shape) for part, make in makers.items()}, w))[0]


BLOCKS = layer(
    weight=lambda n, k: torch.ones(n, k).to(E4M3), weight_scale_inv=lambda n, k: torch.ones(n // 128, k // 128)
)
WORDS = layer(qweight=lambda n, k: ints(k // 8, n), scales=lambda n, k: torch.ones(k // 32, n))
PACKED = layer(
    weight_packed=lambda n, k: ints(n, k // 8),
    weight_scale=lambda n, k: torch.ones(n, k // 32),
    weight_shape=lambda n, k: torch.tensor([n, k]),
)
FLOATS = layer(weight=torch.ones)
MIXTRAL = written_layer(lambda weight: ({"weight": weight}, weight), names=("w1", "w3", "w2"))[0]


def without(tensors, start):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(start)}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, None, "tensors is empty"),
        ({"mlp.experts.0.up_proj.weight": torch.ones(2, 2)}, None, "mlp.experts.0.up_proj.weight.*names below"),
        (without(BLOCKS, "1.up_proj"), FP8, "1.up_proj .*is missing"),
        (without(BLOCKS, "0."), FP8, "0.gate_proj .*is missing"),
        (without(BLOCKS, "1.down_proj.weight_s"), FP8, "1.down_proj.weight_scale_inv is missing"),
        (
            BLOCKS | {"0.up_proj.weight_scale_inv": torch.ones(2, 1)},
            FP8,
            r"0.up_proj.weight_scale_inv has shape \[2, 1",
        ),
        (BLOCKS | {"0.w1.weight": torch.ones(2, 2)}, FP8, "0.w1.weight under two names"),
        (BLOCKS | {"0.up_proj.lora_A": torch.ones(2, 2)}, FP8, "0.up_proj.lora_A is no part of fp8_block"),
        (BLOCKS | {"0.up_proj.bias": torch.ones(128)}, FP8, "1.up_proj.bias is missing"),
        (BLOCKS | {"1.up_proj.weight": torch.ones(100, 256).to(E4M3)}, FP8, "1.up_proj has 100 outputs"),
        (without(BLOCKS, "1.up") | {"1.up_proj.weight": torch.ones(128, 256)}, FP8, "1.up_proj is float.*one format"),
        (BLOCKS, {**FP8, "weight_block_size": [256, 256]}, r"block size is \[256, 256\]"),
        (BLOCKS, {**FP8, "fmt": "e5m2"}, "fmt 'e5m2'"),
        (BLOCKS, {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        (WORDS, {**GPTQ, "bits": 8}, "bits 8"),
        (WORDS, {**GPTQ, "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (WORDS, {**GPTQ, "group_size": 128}, "0.gate_proj.scales has 8 groups for 256 inputs"),
        (WORDS, {**GPTQ, "sym": False}, "0.gate_proj.qzeros is missing"),
        (WORDS, None, "pass the quantization_config"),
        (WORDS | {"1.down_proj.g_idx": torch.arange(128).flip(0) // 32}, GPTQ, "1.down_proj.g_idx is shuffled"),
        (WORDS, {"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        (WORDS, {"quant_method": "awq"}, "0.gate_proj.scales .*AWQ's"),
        (PACKED | {"0.up_proj.weight_g_idx": torch.arange(256) % 8}, None, "0.up_proj.weight_g_idx is shuffled"),
        (PACKED | {"0.up_proj.weight_packed": ints(128, 64)}, None, "0.up_proj.weight_packed .*8 bits each"),
        (PACKED | {"0.up_proj.weight_global_scale": torch.ones(1)}, None, "weight_global_scale is no part of int4"),
        (PACKED, compressed(num_bits=4, group_size=32, symmetric=False), "weight_zero_point is missing"),
        (PACKED, compressed(num_bits=2, strategy="group"), "int2 by group"),
        (PACKED, {**compressed(num_bits=4), "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (PACKED, {**compressed(num_bits=4), "transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (PACKED, compressed(num_bits=8, symmetric=False), "asymmetric int8 by channel"),
        (PACKED, compressed(num_bits=8, type="float"), "stored as int4, but quantization_config gives it fp8"),
        (without(MIXTRAL, ("0.w1", "1.w1")), None, r"0.gate_proj \(or 0.w1\) is missing"),
        (without(MIXTRAL, "1.w3"), None, r"1.up_proj \(or 1.w3\) is missing"),
        (FLOATS | {"10000000.gate_proj.weight": torch.ones(128, 256)}, None, "2.gate_proj .*is missing.* 10000000"),
        (FLOATS | {f"{'9' * 5000}.gate_proj.weight": torch.ones(1)}, None, "expected the names below"),
        ({"down_proj": torch.ones(1, 1, 1).expand(10**9, 1, 1)}, None, "1000000000 experts; expected up to 8192"),
        (PACKED, {**compressed(), "config_groups": [1]}, r"config_groups \[1\]; expected an object"),
        (PACKED, {**compressed(), "config_groups": {"a": 1}}, "config_groups.a 1; expected an object"),
        (PACKED, {**compressed(num_bits=4), "ignore": ["re:("]}, "in ignore, which is no regular expression"),
        (WORDS, {**GPTQ, "dynamic": {"+:.*": {"sym": "no"}}}, r"dynamic.\+:.\*.sym 'no'"),
        (WORDS, {**GPTQ, "group_size": 0}, "group_size 0"),
        (WORDS, {**GPTQ, "is_marlin_format": True}, "is_marlin_format"),
        (WORDS, {**GPTQ, "quant_method": "auto-round", "rotation_config": {"a": 1}}, "rotation_config"),
        (WORDS, {"quant_method": "awq", "format": "gemv_fast"}, "format 'gemv_fast'"),
        (BLOCKS, {**FP8, "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (BLOCKS, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "quant_method 'mxfp8'"),
        (BLOCKS, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        (BLOCKS, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        (BLOCKS, {"quant_method": "experts_int8"}, "leaves every module in floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(tensors, config, message):
    with pytest.raises(ValueError, match=message):
        ExpertWeights.from_checkpoint(tensors, config)


def test_a_layer_that_was_left_in_bf16_is_read_as_floats():
    tensors, w13, w2 = written_layer(lambda weight: ({"weight": weight.bfloat16()}, weight.bfloat16()))
    weights = ExpertWeights.from_checkpoint(tensors, GPTQ)
    assert (
        weights.format == "float"
        and torch.equal(weights.w13, w13.bfloat16())
        and torch.equal(weights.w2, w2.bfloat16())
    )


def test_desc_act_is_served_where_it_shuffled_nothing():
    tensors = WORDS | {"0.up_proj.g_idx": torch.arange(256) // 32}
    assert ExpertWeights.from_checkpoint(tensors, {**GPTQ, "desc_act": True}).format == "int4"


@pytest.mark.parametrize(
    ("config", "stored_zero"),
    [
        (GPTQ, 3),
        ({**GPTQ, "sym": False}, 7),
        ({**GPTQ, "sym": False, "checkpoint_format": "gptq_v2"}, 8),
        ({"quant_method": "awq"}, 8),
    ],
)
def test_nibble_8_with_zero_8_is_0(config, stored_zero):
    def words(nibble, *shape):
        return torch.full((*shape[:-1], 4 * shape[-1]), nibble * 17, dtype=torch.uint8).view(torch.int32)

    awq = config["quant_method"] == "awq"
    tensors = layer(
        qweight=lambda n, k: words(8, k, n // 8) if awq else words(8, k // 8, n),
        qzeros=lambda n, k: words(stored_zero, k // 32, n // 8),
        scales=lambda n, k: torch.ones(k // 32, n),
    )
    assert not any(matrix.any() for matrix in ExpertWeights.from_checkpoint(tensors, config).dequantize())
