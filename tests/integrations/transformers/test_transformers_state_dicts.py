"""`load_state_dict` takes experts only in the format that the layer holds."""

import copy
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, assert_same
from tiny_models import logits, tiny

from tilestep.formats import FORMATS
from tilestep.integrations.transformers import patch
from tilestep.integrations.transformers.experts.state_dicts import label_of

safetensors = pytest.importorskip("safetensors.torch")

EXPERTS = "model.layers.0.mlp.experts"
SIZES = {"num_hidden_layers": 1, "num_experts": 2, "moe_intermediate_size": 8}
QUANTISED = [name for name in FORMATS if name != "float"]
STORED = safetensors.load_file(ROOT / "tests" / "stored" / "experts-state-dicts-unlabelled.safetensors")
UNLABELLED = sorted({name.partition(".")[0] for name in STORED if "." in name})


def patched(format, dtype=torch.float32, spread=0.1, **options):
    model = tiny("qwen3_moe", **SIZES, initializer_range=spread).to(dtype)
    patch(model, format, **options)
    return model


@cache
def other_state(format):
    return patched(format, spread=0.2).state_dict()


def stored(format):
    """A whole model's state dict, whose experts are as a release with no labels stored them."""
    rest = {name: tensor for name, tensor in other_state("float").items() if not name.startswith(EXPERTS)}
    names = [name for name in STORED if name.startswith(f"{format}.")]
    return rest | {EXPERTS + name.removeprefix(format): STORED[name].clone() for name in names}


def assert_refused(model, state, message, whole=True):
    """A quantised model loads nothing. Where only a layer can refuse, that layer loads nothing."""
    kept = model if whole else model.get_submodule(EXPERTS)
    before = copy.deepcopy(kept.state_dict())
    for options in ({}, {"strict": False}, {"assign": True}):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state, **options)
        assert_same(kept.state_dict(), before)


@pytest.mark.parametrize("ours", FORMATS)
def test_every_other_format_is_refused_by_name(ours):
    model = patched(ours)
    for theirs in set(FORMATS) - {ours}:
        message = rf"are {ours} .*no float weights" if theirs == "float" else rf"holds {ours} .* are {theirs} "
        assert_refused(model, other_state(theirs), message, whole=ours != "float")


def test_a_part_of_a_model_refuses_too():
    layer, state = patched("int8").model.layers[0], patched("fp8", spread=0.2).model.layers[0].state_dict()
    before = copy.deepcopy(layer.mlp.experts.state_dict())
    with pytest.raises(RuntimeError, match=r"mlp\.experts holds int8 .* are fp8 "):
        layer.load_state_dict(state)
    assert_same(layer.mlp.experts.state_dict(), before)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_its_own_format_loads_through_a_file(tmp_path, format, assign):
    model, other = patched(format), patched(format, spread=0.2)
    safetensors.save_file(other.state_dict(), tmp_path / "state")
    model.load_state_dict(safetensors.load_file(tmp_path / "state"), assign=assign)
    assert_same(logits(model), logits(other))


def test_scales_of_another_dtype_or_group_size_are_refused():
    model = patched("int4", torch.bfloat16)
    assert_refused(model, patched("int4", torch.float16).state_dict(), r"128 0 bfloat16\).*128 0 float16\)")
    assert_refused(model, patched("int4", torch.bfloat16, group_size=64).state_dict(), r"int4 \(128 .*int4 \(64 ")


@pytest.mark.parametrize("change", [lambda bits: bits.float(), lambda bits: bits[:1]], ids=["cast", "cut"])
def test_a_changed_tensor_is_refused(change):
    state, name = dict(other_state("fp8")), f"{EXPERTS}.w2_scale_bits"
    assert_refused(patched("fp8"), state | {name: change(state[name])}, "w2_scale_bits is .* hold it as int32")


def test_a_label_names_a_ranks_share():
    experts = patched("int8").get_submodule(EXPERTS)
    split = SimpleNamespace(ranks=SimpleNamespace(rank=1, size=2))
    assert label_of(experts.tilestep.weights(experts), None) == "format__int8__float32"
    assert label_of(experts.tilestep.weights(experts), split) == "format__int8__float32__rank__1__of__2"


@pytest.mark.parametrize("format", UNLABELLED)
def test_a_state_dict_with_no_label_loads_whole_or_a_tensor_at_a_time(format):
    whole, in_parts = patched(format), patched(format)
    whole.load_state_dict(stored(format))
    for name, tensor in stored(format).items():
        in_parts.load_state_dict({name: tensor}, strict=False)
    assert_same(in_parts.state_dict(), whole.state_dict())
    experts = whole.get_submodule(EXPERTS)
    assert_same(experts.tilestep.weights(experts).dequantize()[1][1], STORED[f"{format}_dequantised"])


@pytest.mark.parametrize("ours", QUANTISED)
def test_a_state_dict_with_no_label_is_refused_by_every_other_format(ours):
    model = patched(ours)
    for theirs in set(UNLABELLED) - {ours}:
        assert_refused(model, stored(theirs), rf"holds {ours} .* are {theirs};")
