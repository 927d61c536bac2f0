"""Each published layout, as its own ecosystem packs or unpacks it. vLLM's GPTQ and AWQ are in its own tests."""

from types import SimpleNamespace

import pytest
import torch
from layers import assert_reads, written_layer

from tilestep import ExpertWeights

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
transformers = pytest.importorskip("transformers")


def compressed(compressor, **arguments):
    """A writer, and the config that goes with it."""
    weights = quantization.QuantizationArgs(**arguments)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}).model_dump(mode="json")

    def write(weight):
        n, k = weight.shape
        sides = weights.block_structure or (n if weights.strategy == "tensor" else 1, weights.group_size or k)
        blocks = torch.nn.functional.pad(weight, (0, -k % sides[1], 0, -n % sides[0]))
        blocks = blocks.unflatten(1, (-1, sides[1])).unflatten(0, (-1, sides[0]))
        scale, zero = quantization.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
        if weights.strategy == "tensor":
            scale, zero = scale.flatten(), zero.flatten()
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, quantization.fake_quantize(weight, scale, zero, weights)

    return write, config


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("group_size", "hidden", "intermediate"),
    [(16, 80, 48), (32, 256, 96), (96, 192, 96), (128, 256, 128), (None, 128, 64), (None, 75, 21)],
)
def test_compressed_tensors_int4(symmetric, group_size, hidden, intermediate):
    strategy = "group" if group_size else "channel"
    sizes = {"num_bits": 4, "strategy": strategy, "group_size": group_size, "symmetric": symmetric}
    write, config = compressed(compressors.PackedQuantizationCompressor, **sizes)
    layer = written_layer(write, hidden, intermediate)
    assert_reads(layer, config, "int4")
    if group_size != 96:
        assert_reads(layer, None, "int4")


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        ("int8", {"type": "int", "strategy": "channel"}),
        ("int8", {"type": "int", "strategy": "tensor"}),
        ("fp8", {"type": "float", "strategy": "channel"}),
        ("fp8", {"type": "float", "strategy": "tensor"}),
        ("fp8_block", {"type": "float", "strategy": "block", "block_structure": [128, 128]}),
        ("fp8_block", {"type": "float", "strategy": "block", "block_structure": [64, 32]}),
    ],
)
def test_compressed_tensors_8_bits(format, arguments):
    inputs = {"num_bits": 8, "type": arguments["type"], "strategy": "token", "dynamic": True}
    # Asymmetric activations, or those in small groups, are finer than ours would be.
    finer = [None, inputs | {"symmetric": False}, inputs | {"strategy": "group", "group_size": 16}]
    for given, expected in [(inputs, format), *((each, f"{format}_w8a16") for each in finer)]:
        write, config = compressed(compressors.NaiveQuantizationCompressor, num_bits=8, **arguments)
        config["config_groups"]["group_0"]["input_activations"] = given
        assert_reads(written_layer(write, 320, 192), config, expected)


def test_compressed_tensors_int8_in_blocks_has_a_scale_for_each_row_of_a_block():
    blocks = {"type": "int", "strategy": "block", "block_structure": [128, 64]}
    write, config = compressed(compressors.NaiveQuantizationCompressor, num_bits=8, **blocks)
    assert_reads(written_layer(write, 320, 192), config, "int8_group_w8a16")


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_transformers_fp8_blocks(scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)

    def write(weight):
        stored = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"a.weight": weight})
        codes, scales = stored["a.weight"], stored["a.weight_scale_inv"]
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales.float().kron(torch.ones(128, 128))

    layer = written_layer(write, 256, 384, names=("w1", "w3", "w2"))
    for given in (config, config.to_dict(), None):
        assert assert_reads(layer, given, "fp8_block").block_shape == (128, 128)


def test_gpt_oss_mxfp4_as_transformers_unpacks_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    tensors, floats = {}, []
    for name, n, k in (("gate_up_proj", 192, 160), ("down_proj", 160, 96)):
        blocks = torch.randint(256, (2, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(100, 135, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": torch.randn(2, n).bfloat16()}
        floats.append(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)
    w13 = torch.cat([floats[0][:, 0::2], floats[0][:, 1::2]], 1)
    weights = assert_reads((tensors, w13, floats[1]), {"quant_method": "mxfp4"}, "mxfp4", rtol=0)
    assert weights.interleaved and torch.equal(weights.w13_bias, tensors["gate_up_proj_bias"].float())


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")])
def test_nvfp4_as_compressed_tensors_unpacks_its_bytes(names):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    torch.manual_seed(0)

    def write(weight):
        n, k = weight.shape
        octets, second = torch.randint(256, (n, k // 2), dtype=torch.uint8), torch.rand(()) / 999
        scales = torch.randint(127, (n, k // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
        meant = unpack_fp4_from_uint8(octets, n, k, torch.float32) * scales.float().repeat_interleave(16, 1) * second
        return {"weight": octets, "weight_scale": scales, "weight_scale_2": second, "input_scale": second}, meant

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert assert_reads(written_layer(write, 80, 48, names=names), config, "nvfp4").gated == (len(names) == 3)


@pytest.mark.parametrize(("kind", "activation"), [("qwen3_moe", "silu"), ("gpt_oss", "swigluoai")])
def test_stacked_floats_give_what_transformers_own_experts_do(kind, activation):
    from tilestep import fused_moe

    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, num_local_experts=4, **sizes)
    experts = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0].mlp.experts
    torch.manual_seed(0)
    for parameter in experts.parameters():
        parameter.data.normal_()
    x, (factors, ids) = torch.randn(5, 32), torch.rand(5, 4).topk(2)
    weights = ExpertWeights.from_checkpoint(experts.state_dict())
    got = fused_moe(x, weights, ids, factors, activation=activation)
    torch.testing.assert_close(got, experts(x, ids, factors), rtol=1e-4, atol=1e-3)
