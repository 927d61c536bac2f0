"""Checkpoints in which the writing library itself gave each module its scheme, and says what its weights are."""

import json
import os
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import run_python

from tilestep import ExpertWeights, Projection
from tilestep.formats import FORMATS
from tilestep.formats.schemes import read_quantization

EIGHT_BITS = {"fp8", "int8_w8a16", "fp8_block_w8a16"}


@pytest.mark.parametrize(
    ("library", "count", "formats"),
    [
        ("compressed_tensors", 40, set(FORMATS)),
        ("modelopt", 8, {"float", "nvfp4", *EIGHT_BITS}),
        ("auto_round", 8, {"float", "int4", "int8_group_w8a16"}),
        ("gptqmodel", 16, {"float", "int4", "int8_w8a16", "int8_group_w8a16"}),
        ("quark", 13, {"float", "int4", "mxfp4", "nvfp4", "int8", "int8_w8a16", "fp8", "fp8_w8a16"}),
        ("bitsandbytes", 12, {"float", "int8_w8a16"}),
    ],
)
def test_each_modules_weights_are_the_librarys(tmp_path, library, count, formats):
    if find_spec(library) is None:
        pytest.skip("runs in `make test-gptqmodel`" if library == "gptqmodel" else "needs the writers extra")
    script = Path(__file__).with_name("mixed_checkpoints.py")
    # Quark compiles some C++ when it is imported, with the ninja that it installs.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {"PATH": path, "TORCH_EXTENSIONS_DIR": str(tmp_path), "TORCHDYNAMO_DISABLE": "1"}
    done = run_python(script, library, count, tmp_path / "written.pt", **environment)
    assert done.returncode == 0, done.stderr[-4000:]
    seen = set()
    for text, tensors, meant in torch.load(tmp_path / "written.pt"):
        for layer in range(4):
            seen.add(check_layer(json.loads(text), tensors, meant, f"model.layers.{layer}.mlp.experts"))
            for name in ("self_attn.q_proj", "mlp.gate"):
                check_projection(json.loads(text), tensors, meant, f"model.layers.{layer}.{name}")
    assert seen == formats


def below(prefix, tensors):
    return {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def assert_as_meant(got, format, want, quantizes_inputs):
    # compressed-tensors gives FP4 weights in bf16, after it has rounded their scales to that.
    rtol = 2**-7 if want.dtype == torch.bfloat16 else 1e-6
    torch.testing.assert_close(got, want.float(), rtol=rtol, atol=0)
    assert (format.inputs is not None) == quantizes_inputs


def check_projection(config, tensors, meant, name):
    projection = Projection.from_checkpoint(below(name, tensors), config, prefix=name)
    assert_as_meant(projection.dequantize(), projection._format, *meant[name])
    assert_same_or_asks_for_prefix(projection, below(name, tensors), config)


def check_layer(config, tensors, meant, prefix):
    own = below(prefix, tensors)
    weights = ExpertWeights.from_checkpoint(own, config, prefix=prefix)
    w13, w2 = weights.dequantize()
    for expert in range(weights.num_experts):
        for name, got in zip(("gate_proj", "up_proj", "down_proj"), (*w13[expert].chunk(2), w2[expert]), strict=True):
            assert_as_meant(got, weights._format, *meant[f"{prefix}.{expert}.{name}"])
    assert read_quantization(config).scheme_of(f"{prefix}.0.up_proj").weight_format().name == weights.format
    assert_same_or_asks_for_prefix(weights, own, config)
    return weights.format


def assert_same_or_asks_for_prefix(named, tensors, config):
    try:
        unnamed = type(named).from_checkpoint(tensors, config)
    except ValueError as error:
        assert "pass prefix" in str(error)
    else:
        assert unnamed.format == named.format
        torch.testing.assert_close(unnamed.dequantize(), named.dequantize(), rtol=0, atol=0)
