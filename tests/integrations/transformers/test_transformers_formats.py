"""Experts of other activations, layouts and formats than float SwiGLU."""

import copy

import pytest
import torch
from helpers import assert_same
from tiny_models import logits, relative_error, structure, tiny, transformers

from tilestep.formats import FORMATS
from tilestep.integrations.transformers import patch

safetensors = pytest.importorskip("safetensors.torch")

EXPERTS = "model.layers.0.mlp.experts"
QUANTISED = [name for name in FORMATS if name != "float"]
E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("kind", "options", "activation"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("mixtral", {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ("mixtral", {"hidden_act": "relu2"}, "relu2"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "silu"),
        ("nemotron_h", {"moe_latent_size": 16}, "relu2"),
        ("gpt_oss", {"swiglu_limit": 0.25}, "swigluoai"),
        ("gpt_oss", {"intermediate_size": 32}, "swigluoai"),  # As in the real model, down_proj is square.
    ],
)
def test_float_experts_keep_their_logits_and_are_not_copied(kind, options, activation):
    model = tiny(kind, **options)
    want, before = logits(model), structure(model)
    handle = patch(model)
    torch.testing.assert_close(logits(model), want)
    for experts in map(model.get_submodule, handle.replaced):
        assert experts.tilestep.stock.activation.name == activation
        assert experts.tilestep.weights(experts).w2.data_ptr() == experts.down_proj.data_ptr()
    handle.undo()
    assert handle.calls["moe"] == 2 and structure(model) == before


def test_transposed_experts_follow_a_cast_and_a_copy():
    model = tiny("gpt_oss", num_experts_per_tok=4)
    want = logits(model)
    patch(model)
    model(torch.tensor([[1, 2]]))  # With gradients on.
    assert_same(logits(copy.deepcopy(model)), logits(model))
    assert relative_error(logits(model.half()), want) < 0.01


@pytest.mark.parametrize("format", QUANTISED)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_every_format_is_narrow_right_and_left_alone_by_a_cast(kind, format):
    model, reference = tiny(kind), tiny(kind)
    name = next(iter(patch(model, format, group_size=16).replaced))
    experts, stock = model.get_submodule(name), reference.get_submodule(name)
    weights = experts.tilestep.weights(experts)
    assert weights.format == format and not list(experts.parameters())
    assert sum(buffer.untyped_storage().nbytes() for buffer in experts.buffers()) == weights.nbytes

    # The stock module, given the numbers that our codes stand for.
    w13, w2 = dequantised = weights.dequantize()
    if kind == "gpt_oss":
        w13, w2 = torch.stack(w13.chunk(2, 1), 2).flatten(1, 2).mT, w2.mT
    for parameter, values in ((stock.gate_up_proj if weights.gated else stock.up_proj, w13), (stock.down_proj, w2)):
        assert relative_error(values, parameter) < 0.15
        parameter.data = values.contiguous()
    inputs = torch.randn(9, 32), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    with torch.no_grad():
        bound = {"int8": 0.02, "fp8": 0.06, "fp8_block": 0.06}.get(format, 1e-5)  # These round the activations too.
        assert relative_error(experts(*inputs), stock(*inputs)) < bound
    model.bfloat16()
    assert_same(experts.tilestep.weights(experts).dequantize()[0], dequantised[0])


@pytest.mark.parametrize(("kind", "format"), [("gpt_oss", None), ("gpt_oss", "nvfp4"), ("nemotron_h", "fp8_block")])
def test_experts_compile_as_one_graph(kind, format):
    model = tiny(kind)
    experts = model.get_submodule(next(iter(patch(model, format).replaced)))
    inputs = torch.randn(3, 32), torch.rand(3, 4).topk(2).indices, torch.rand(3, 2)
    with torch.no_grad():
        assert_same(torch.compile(lambda: experts(*inputs), fullgraph=True, backend="eager")(), experts(*inputs))


def test_quantising_to_float_changes_no_weight():
    model = tiny("mixtral")
    before = structure(model)
    patch(model, "float").undo()
    assert structure(model) == before


def test_quantising_warns_if_only_the_convs_could_be_replaced():
    model = tiny("qwen3_next", num_experts=40, num_experts_per_tok=33)
    with pytest.warns(UserWarning, match="quantised nothing: .*33 routes"):
        patch(model, "w8a8").undo()


def test_experts_inside_an_adapter_are_declined_whole():
    class Adapter(torch.nn.Module):  # As PEFT wraps a module for `target_parameters`.
        def __init__(self, base_layer):
            super().__init__()
            self.base_layer = base_layer

        def forward(self, *inputs):
            return self.base_layer(*inputs)

    model = tiny("qwen3_moe")
    model.set_submodule(EXPERTS, Adapter(model.get_submodule(EXPERTS)))
    handle = patch(model, "w8a8")
    assert "adapter" in handle.declined[EXPERTS] and list(handle.replaced) == ["model.layers.1.mlp.experts"]
    assert logits(model).isfinite().all() and hasattr(model.get_submodule(EXPERTS).base_layer, "down_proj")


@pytest.mark.parametrize("name", ["down_proj", "lora_A.default.weight"])
def test_float_weights_for_quantised_experts_are_not_passed_over(name):
    model, other = tiny("qwen3_moe"), tiny("qwen3_moe", initializer_range=0.05)
    patch(model, "fp8"), patch(other, "fp8")
    with pytest.raises(RuntimeError, match=f"{name} must be loaded before"):
        model.load_state_dict({f"{EXPERTS}.{name}": torch.zeros(4, 32, 24)}, strict=False)
    model.load_state_dict(other.state_dict())
    assert_same(logits(model), logits(other))


@pytest.mark.parametrize("on_experts", [False, True])
def test_an_adapter_that_is_loaded_later_is_followed_or_refused_whole(tmp_path, on_experts):
    peft, model = pytest.importorskip("peft"), tiny("qwen3_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"] * on_experts or None}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    adapted.save_pretrained(tmp_path)
    patch(model, "w8a8")
    before = logits(model)
    if on_experts:
        with pytest.raises(RuntimeError, match=rf"{EXPERTS}\..* must be loaded and merged before"):
            model.load_adapter(str(tmp_path))
        assert_same(logits(model), before)
    else:
        model.load_adapter(str(tmp_path))
        assert relative_error(logits(model), logits(adapted)) < relative_error(before, logits(adapted)) / 4


@pytest.fixture
def load_fp8(tmp_path, monkeypatch):
    """Gives a model with FP8 experts that transformers has loaded, and a float model with the same numbers."""
    quantizer = pytest.importorskip("transformers.quantizers.quantizer_finegrained_fp8").FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # Without a GPU it would dequantise.

    def load(block=(32, 64), **config):
        model = tiny("qwen3_moe", hidden_size=128, moe_intermediate_size=64, num_experts_per_tok=4)
        model.save_pretrained(tmp_path / "float")
        floats, codes = safetensors.load_file(tmp_path / "float" / "model.safetensors"), {}
        for name, weight in [item for item in floats.items() if ".experts." in item[0]]:
            n, k = block or weight.shape
            scales = torch.randint(-10, -7, (weight.shape[0] // n, weight.shape[1] // k)).float().exp2()
            grid = scales.repeat_interleave(n, 0).repeat_interleave(k, 1)
            codes[name] = (weight / grid).clamp(-448, 448).to(E4M3)
            codes[f"{name}_scale_inv"], floats[name] = scales, codes[name].float() * grid
        safetensors.save_file(floats, tmp_path / "float" / "model.safetensors")
        linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        config.update(quant_method="fp8", weight_block_size=block, modules_to_not_convert=linear)
        model.config.quantization_config = config
        model.config.save_pretrained(tmp_path / "fp8")
        safetensors.save_file({**floats, **codes}, tmp_path / "fp8" / "model.safetensors")
        return [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("fp8", "float")]

    return load


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({}, "fp8_block"),
        ({"scale_fmt": "ue8m0"}, "fp8_block"),
        ({"block": None}, "fp8"),
        ({"block": None, "activation_scheme": "static"}, "fp8"),
    ],
)
def test_fp8_experts_are_served_where_transformers_loaded_them(load_fp8, options, format):
    model, floats = load_fp8(**options)
    before, handle, experts = structure(model), patch(model), model.get_submodule(EXPERTS)
    weights, stock = experts.tilestep.weights(experts), floats.get_submodule(EXPERTS)
    assert weights.format == format and weights.w13 is experts.gate_up_proj and weights.w2 is experts.down_proj
    assert_same(weights.dequantize()[0], stock.gate_up_proj.detach())
    assert_same(weights.dequantize()[1], stock.down_proj.detach())
    assert relative_error(logits(model), logits(floats)) < 0.06 and handle.calls["moe"] == 2
    with torch.no_grad():
        experts.down_proj_scale_inv.copy_(2 * experts.down_proj_scale_inv.float())
    assert_same(experts.tilestep.weights(experts).dequantize()[1], 2 * stock.down_proj.detach())
    handle.undo()
    assert structure(model) == before


def test_fp8_experts_are_not_quantised_again(load_fp8):
    model, _ = load_fp8()
    before = structure(model)
    with pytest.warns(UserWarning, match="quantised nothing: .* is already fp8_block"):
        patch(model, "int4").undo()
    assert structure(model) == before


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"block_size": (128, 128)}, "holds both gate and up rows"),
        ({"block_size": (16, 16)}, "each 32, 64 or 128"),
        ({"block_size": (32, 32), "expert_dtype": "fp4"}, "not plain FP8"),
    ],
)
def test_fp8_experts_that_we_would_misread_are_declined(options, reason):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    model = tiny("qwen3_moe", moe_intermediate_size=96)
    kind = fp8.use_experts_implementation(type("Experts", (fp8.FP8Experts,), {}))
    model.set_submodule(EXPERTS, kind(model.config, **options))
    assert reason in patch(model).declined[EXPERTS]
