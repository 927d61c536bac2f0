"""A quantised model as a compressed-tensors checkpoint."""

import copy
import json
import re

import pytest
import torch
from helpers import assert_same
from tiny_models import logits, structure, tiny, transformers

from tilestep import ExpertWeights
from tilestep.formats import FORMATS
from tilestep.integrations.transformers import patch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:transformers reads")

SAVED = ["int8", "fp8", "fp8_block", "int4"]
SIZES = {"hidden_size": 256, "intermediate_size": 128}
# Where each family's checkpoints have a layer's experts, and what they call the first of its projections.
NAMES = {
    "qwen3_moe": ("model.layers.1.mlp.experts.", "gate_proj"),
    "mixtral": ("model.layers.1.block_sparse_moe.experts.", "w1"),
    "nemotron_h": ("backbone.layers.1.mixer.experts.", "up_proj"),
    "granitemoe": ("model.layers.1.block_sparse_moe.experts.", "gate_proj"),
}


def quantised(kind, format, **options):
    """The model, and the weights of its layer 1."""
    model = tiny(kind, **SIZES, moe_intermediate_size=128)
    name = next(name for name in patch(model, format, **options).replaced if ".1." in name)
    return model, model.get_submodule(name).tilestep.weights(model.get_submodule(name))


def read(folder, prefix=""):
    """The tensors below `prefix`, and the quantization_config."""
    tensors = {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.load_file(file).items()}
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}, config


@pytest.mark.parametrize("format", SAVED)
@pytest.mark.parametrize("kind", NAMES)
def test_a_checkpoint_has_the_familys_names_and_reads_back_exactly(tmp_path, kind, format):
    model, weights = quantised(kind, format)
    before = structure(model)
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert structure(model) == before and not hasattr(model.config, "quantization_config")
    prefix, first = NAMES[kind]
    tensors, config = read(tmp_path, prefix)
    loaded = ExpertWeights.from_checkpoint(tensors, config)
    assert loaded.format == format and f"3.{first}.weight_scale" in tensors
    for got, want in zip(loaded.dequantize(), weights.dequantize(), strict=True):
        assert_same(got, want)
    (target,) = config["config_groups"]["group_0"]["targets"]
    for name in read(tmp_path)[0]:
        assert bool(re.match(target.removeprefix("re:"), name.rpartition(".")[0])) == (".experts." in name)


@pytest.mark.parametrize(("format", "group_size"), [*((format, 32) for format in SAVED), ("int4", -1)])
def test_compressed_tensors_reads_the_same_numbers(tmp_path, format, group_size):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model, weights = quantised("qwen3_moe", format, group_size=group_size)
    model.save_pretrained(tmp_path)
    w13, w2 = weights.dequantize()
    for name, want in {"gate_proj": w13[2, :128], "up_proj": w13[2, 128:], "down_proj": w2[2]}.items():
        tensors, config = read(tmp_path, f"{NAMES['qwen3_moe'][0]}2.{name}.")
        scheme = quantization.QuantizationConfig.model_validate(config).config_groups["group_0"]
        compressor = compressors.BaseCompressor.get_value_from_registry(config["format"])
        assert_same(compressor.decompress(tensors, scheme)["weight"], want)


@pytest.mark.filterwarnings("error:transformers reads")
@pytest.mark.parametrize(("format", "keep"), [("fp8", []), ("fp8", ["model.layers.0"]), ("int4", [])])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_transformers_loads_the_model_again(tmp_path, kind, format, keep):
    pytest.importorskip("compressed_tensors")
    model, weights = quantised(kind, format, keep_float=keep)
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    experts = loaded.model.layers[1].mlp.experts
    for got, want in zip((experts.gate_up_proj, experts.down_proj), weights.dequantize(), strict=True):
        assert_same(got.detach(), want)
    if format == "int4":  # Its activations are not rounded.
        torch.testing.assert_close(logits(loaded), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "format", "keep", "reason"),
    [
        ("granitemoe", "fp8", [], "only as stacked floats"),
        ("mixtral", "int8", [], "no int8 experts"),
        ("mixtral", "fp8_block", [], "no fp8_block experts"),
        ("mixtral", "int4", ["model.layers.0"], "no float experts beside int4"),
    ],
)
def test_a_checkpoint_that_transformers_could_not_load_makes_it_raise(tmp_path, kind, format, keep, reason):
    with pytest.warns(UserWarning, match=f"{reason}.*will not load the experts of this checkpoint"):
        quantised(kind, format, keep_float=keep)[0].save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == kind  # As vLLM reads it.
    pytest.importorskip("compressed_tensors")  # Without it, transformers raises before it meets our guard.
    with pytest.raises(ValueError, match=f"{reason}.*load it with vLLM.*or load the original checkpoint and patch it"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_every_format_comes_back_with_its_weights_or_fails_with_the_way_out(tmp_path, kind, format):
    pytest.importorskip("compressed_tensors")
    model = tiny(kind, **SIZES, moe_intermediate_size=128)
    name = next(iter(patch(model, format, group_size=-1 if format == "int4" else 128).replaced))
    try:
        model.save_pretrained(tmp_path)
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    except (RuntimeError, ValueError) as error:
        assert format != "float" and re.search("the original checkpoint,? and patch it", str(error))
        return
    assert not any(report.values())
    ours, theirs = model.get_submodule(name), loaded.get_submodule(name)
    assert_same((theirs.gate_up_proj.detach(), theirs.down_proj.detach()), ours.tilestep.weights(ours).dequantize())


def test_a_model_that_is_saved_over_an_unreadable_one_loads(tmp_path):
    quantised("mixtral", "int8")[0].save_pretrained(tmp_path)
    model = tiny("mixtral")
    model.save_pretrained(tmp_path)
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_a_model_of_which_only_a_part_was_patched_writes_no_weights(tmp_path):
    model = tiny("mixtral")
    patch(model.model, "fp8")
    with pytest.raises(RuntimeError, match=r"only a part of it was given to patch.*patch the whole model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_float_layer_is_ignored_by_its_name_in_the_checkpoint(tmp_path):
    model = tiny("mixtral", num_hidden_layers=11, tie_word_embeddings=True)
    patch(model, "fp8", keep_float=["model.layers.1"])
    copy.deepcopy(model).save_pretrained(tmp_path)
    tensors, config = read(tmp_path)
    (pattern,) = config["ignore"]
    ignored = {name for name in tensors if re.match(pattern.removeprefix("re:"), name)}
    assert ignored == {name for name in tensors if name.startswith(NAMES["mixtral"][0])}
    assert len(ignored) == 12 and {tensors[name].dtype for name in ignored} == {torch.float32}


@pytest.mark.parametrize(
    ("kind", "format", "options", "reason"),
    [
        ("mixtral", "mxfp4", {}, "mxfp4 weights are not written"),
        ("mixtral", "nvfp4", {}, "nvfp4 weights are not written"),
        ("mixtral", "int4", {}, "32 inputs.*group_size that divides them"),
        ("mixtral", "fp8_block", {}, "needs whole blocks"),
        ("gpt_oss", "int8", {}, "biased, interleaved or transposed"),
        ("mixtral", "int8", {"state_dict": {}}, "state_dict cannot be changed"),
        ("mixtral", "int8", {"save_original_format": False}, "save_original_format cannot be changed"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_nothing_is_written(tmp_path, kind, format, options, reason):
    model = tiny(kind)
    patch(model, format)
    want = logits(model)
    with pytest.raises(RuntimeError, match=f"cannot be saved: .*{reason}"):
        model.save_pretrained(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())
    assert_same(logits(model), want)
