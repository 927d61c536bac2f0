"""`Projection.from_checkpoint`: what it keeps, and what it refuses by name. `tests/formats` has every layout."""

import pytest
import torch

from tilestep import ExpertWeights, Projection, norm_linear

PREFIX = "model.layers.3.linear_attn.out_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
# Every nibble is 9, which stands for one step above 0.
WORDS = {"qweight": torch.full((32, 24), 0x99, dtype=torch.uint8).view(torch.int32), "scales": torch.ones(8, 6) / 4}
INT8 = {"weight": torch.ones(6, 32, dtype=torch.int8), "weight_scale": torch.ones(6, 1)}


def test_a_layer_with_a_bias_is_read_and_run(off_ascend):
    tensors = {name: tensor.to(off_ascend.device) for name, tensor in {**WORDS, "bias": torch.arange(6.0)}.items()}
    projection = Projection.from_checkpoint(tensors, GPTQ, prefix=PREFIX)
    assert (projection.format, projection.out_features, projection.in_features) == ("int4", 6, 256)
    (y,), _ = norm_linear(off_ascend.floats([[1] * 256]).bfloat16(), [projection], backend=off_ascend.backend)
    assert y.tolist() == [[64, 65, 66, 67, 68, 69]]


@pytest.mark.parametrize(
    ("tensors", "config"), [(WORDS, GPTQ), (INT8, None), ({"weight": torch.ones(32, 6).t()}, GPTQ)], ids=lambda _: ""
)
def test_the_result_is_a_contiguous_copy_with_no_gradient(tensors, config):
    tensors = {**tensors, "bias": torch.ones(6)}
    tensors = {name: tensor.clone().requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}
    projection = Projection.from_checkpoint(tensors, config)
    weight = projection.dequantize().clone()
    for tensor in tensors.values():
        tensor.detach().zero_()
    assert weight.all() and torch.equal(projection.dequantize(), weight) and projection.bias.all()
    assert all(part.is_contiguous() and not part.requires_grad for part in (*projection._parts, projection.bias))


@pytest.mark.parametrize("name", ["input_scale", "k_scale", "v_scale", "output_scale"])
def test_the_scales_of_activations_and_of_the_kv_cache_change_no_weight(name):
    assert (Projection.from_checkpoint({**INT8, name: torch.tensor(3.0)}).dequantize() == 1).all()


def test_rules_that_the_tensors_cannot_settle_need_the_prefix():
    int8 = {"type": "int", "num_bits": 8}
    groups = {
        "a": {"targets": ["re:.*linear_attn.*"], "weights": int8},
        "b": {"targets": ["Linear"], "weights": int8, "input_activations": int8},
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    with pytest.raises(ValueError, match=r"projection could be .*; pass prefix.*out_proj"):
        Projection.from_checkpoint(INT8, config)
    prefixes = (PREFIX, f"{PREFIX}.", "model.layers.3.mlp.down_proj")
    formats = [Projection.from_checkpoint(INT8, config, prefix=prefix).format for prefix in prefixes]
    assert formats == ["int8_w8a16", "int8_w8a16", "int8"]


@pytest.mark.parametrize(
    ("tensors", "config", "prefix", "error", "message"),
    [
        ([], None, None, TypeError, "tensors must be a dict of tensors by name, got list"),
        ({}, None, None, ValueError, 'tensors is empty; expected names such as "weight"'),
        ({"weight": 1}, None, None, TypeError, "weight must be a tensor, got int"),
        ({0: torch.ones(2, 2)}, None, None, ValueError, "tensors has 0; expected the names below"),
        ({f"{PREFIX}.weight": torch.ones(2, 2)}, None, PREFIX, ValueError, "out_proj.weight'; expected the names"),
        ({"bias": torch.ones(6)}, None, None, ValueError, "tensors has only bias; expected a weight too"),
        ({"weight": torch.ones(2, 2, 2)}, None, None, ValueError, r"projection.weight has shape \[2, 2, 2\]"),
        ({"weight": torch.ones(1, 40000)}, None, None, ValueError, "inputs is 40000; expected 1 to 32768"),
        ({"weight": torch.ones(0, 8)}, None, None, ValueError, "outputs is 0"),
        (WORDS, "gptq", None, TypeError, "quantization_config must be a dict or None"),
        (WORDS, GPTQ, 3, TypeError, "prefix must be a module's name or None, got int"),
        (WORDS, GPTQ, "", ValueError, "prefix is empty"),
        (WORDS, None, None, ValueError, "pass the quantization_config"),
        (WORDS, GPTQ | {"bits": 2}, PREFIX, ValueError, "bits 2"),
        (WORDS, GPTQ | {"sym": False}, PREFIX, ValueError, f"{PREFIX}.qzeros is missing"),
        (WORDS, GPTQ | {"group_size": 128}, None, ValueError, "projection.scales has 8 groups for 256 inputs"),
        (WORDS, GPTQ | {"dynamic": {"-:.*linear_attn": {}}}, PREFIX, ValueError, f"leaves {PREFIX} in floats"),
        (WORDS | {"g_idx": torch.arange(256) % 8}, GPTQ, PREFIX, ValueError, f"{PREFIX}.g_idx is shuffled"),
        (WORDS | {"lora_A": torch.ones(2)}, GPTQ, None, ValueError, "projection.lora_A is no part of int4"),
        (WORDS | {"bias": torch.ones(5)}, GPTQ, PREFIX, ValueError, r"out_proj.bias has shape \[5\]; expected \[6\]"),
        (WORDS | {"bias": torch.ones(6, device="meta")}, GPTQ, None, ValueError, "bias is on meta; expected one"),
        (WORDS | {"scales": torch.full((8, 6), 2.0**26)}, GPTQ, None, ValueError, r"scales below 2\*\*26"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(tensors, config, prefix, error, message):
    with pytest.raises(error, match=message):
        Projection.from_checkpoint(tensors, config, prefix=prefix)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_a_constructor_sends_packed_codes_to_from_checkpoint(dtype):
    codes = torch.zeros(2, 8, 4, dtype=dtype)
    with pytest.raises(TypeError, match=r"weight has dtype .* Pass packed codes to Projection\.from_checkpoint"):
        Projection(codes[0], torch.ones(8, 1))
    with pytest.raises(TypeError, match=r"w13 has dtype .* Pass packed codes to ExpertWeights\.from_checkpoint"):
        ExpertWeights(codes, codes)
