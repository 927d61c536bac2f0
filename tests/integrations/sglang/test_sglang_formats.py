"""Checkpoints as SGLang's own loaders leave them, served by the plugin, against transformers in fp32."""

import pytest
import torch
from sglang_models import checkpoint
from sglang_runner import assert_explained, layers_of, load, log_probabilities, reasons, served
from tiny_models import relative_error

from tilestep.integrations.common.patches import find

pytestmark = pytest.mark.forked

PROMPTS, NEXT = [[3, 1, 4, 1, 5, 9, 2], [6, 5]], [3, 5]
MARLIN = {"moe_runner_backend": "marlin"}
# The flags with which SGLang loads each kind as it would on a GPU, and the error that its rounding of inputs allows.
KINDS = {
    "fp8 by block": ({}, 0.06),
    "fp8 by tensor": ({}, 0.08),
    "compressed fp8 by block": ({}, 0.06),
    "compressed fp8 by channel": ({}, 0.06),
    "compressed fp8 by tensor": ({}, 0.08),
    "modelopt fp8": ({}, 0.08),
    "int8": ({"quantization": "w8a8_int8"}, 0.03),
    "compressed int4": ({}, 0.005),
    "gptq": ({}, 0.005),
    "awq": ({}, 0.005),
    "nvfp4": (MARLIN, 0.005),
    "compressed nvfp4": ({}, 0.005),
}


@torch.no_grad()
def block_errors(runner, reference):
    x = torch.randn(24, 512, generator=torch.Generator().manual_seed(0)).half()
    pairs = zip(layers_of(runner), reference.get_decoder().layers, strict=True)
    return [relative_error(ours.mlp(x.clone()), theirs.mlp(x.float()[None])[0]) for ours, theirs in pairs]


@torch.no_grad()
def model_error(runner, reference):
    got = log_probabilities(runner, PROMPTS, NEXT)
    want = [
        reference(torch.tensor([[*prompt, token]])).logits[0, -2:] for prompt, token in zip(PROMPTS, NEXT, strict=True)
    ]
    return (got - torch.stack(want, 1).log_softmax(-1)).abs().mean().item()


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_served(tmp_path, kind):
    (flags, limit), reference = KINDS[kind], checkpoint(tmp_path / "model", kind=kind)
    runner = load(tmp_path / "model", tmp_path, "moe,layer", **flags)
    assert_explained(tmp_path / "model", flags)
    assert max(block_errors(runner, reference)) < limit
    assert (served("moe_layers"), served("moe_blocks"), served("moe_block")) == (4, 4, 4)
    assert served("layer_projections") == 11  # They have passed the self-check beside SGLang's own linear layers.


@pytest.mark.parametrize("model", ["qwen3.5", "multimodal", "dense"])
def test_a_whole_model_agrees_with_transformers(tmp_path, model):
    reference = checkpoint(tmp_path / "model", model)
    assert model_error(load(tmp_path / "model", tmp_path), reference) < 0.005
    assert (served("gdn_layers"), served("decoder_layers")) == (3, 4)
    assert_explained(tmp_path / "model", {})
    assert served("layer_projections") == (19 if model == "dense" else 11)


def test_the_layer_part_alone_runs_sglangs_delta_rule_between_our_projections(tmp_path):
    reference = checkpoint(tmp_path / "model", "qwen3-next")
    assert model_error(load(tmp_path / "model", tmp_path, "layer"), reference) < 0.005
    assert (served("gdn_layers"), served("layer_projections")) == (0, 11)


@pytest.mark.parametrize(("kind", "limit"), [("bf16", 0.005), ("fp8 by block", 0.06)])
def test_a_shared_expert_among_the_routed_ones_is_served(tmp_path, monkeypatch, kind, limit):
    """On a GPU, SGLang stores Qwen3-Next's that way."""
    monkeypatch.setattr("sglang.srt.models.qwen2_moe._qwen_fuses_on_this_platform", lambda fuses_on_cuda: True)
    reference = checkpoint(tmp_path / "model", "qwen3-next", kind)
    runner = load(tmp_path / "model", tmp_path, "moe")
    assert layers_of(runner)[0].mlp.experts.num_experts == 9
    assert_explained(tmp_path / "model", {})
    assert max(block_errors(runner, reference)) < limit
    assert served("moe_block") == 4


def test_the_routed_experts_are_served_beside_a_shared_expert_that_we_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setattr(
        find("sglang.srt.layers.quantization.fp8:Fp8LinearMethod"), "is_fp4_expert", True, raising=False
    )
    reference = checkpoint(tmp_path / "model", kind="fp8 by block")
    runner = load(tmp_path / "model", tmp_path, "moe,layer")
    in_the_self_check = served("fused_moe")
    assert max(block_errors(runner, reference)) < KINDS["fp8 by block"][1]
    assert reasons("moe_blocks") == {"SGLang has its own layout of the shared expert": 4}
    assert reasons("layer_projections") == {"SGLang has its own layout of a projection": 11}
    assert served("moe_layers") == 4 and served("fused_moe") == in_the_self_check + 4


def test_4_bit_experts_are_held_once_and_refuse_an_update(tmp_path):
    checkpoint(tmp_path / "model", kind="compressed int4")
    runner = load(tmp_path / "model", tmp_path, "moe")
    assert not any(parameter.numel() for layer in layers_of(runner) for parameter in layer.mlp.experts.parameters())
    done, message = runner.weight_updater.update_weights_from_disk(str(tmp_path / "model"), "auto")
    assert not done and "take moe out of TILESTEP_SGLANG" in message


def test_4_bit_experts_that_fail_the_self_check_are_all_left_to_marlin(tmp_path, monkeypatch):
    from tilestep.integrations.sglang import packed

    read = packed.read
    monkeypatch.setattr(packed, "read", lambda *given: read(*given)._map(lambda bank: bank.flip(0)))
    reference = checkpoint(tmp_path / "model", kind="compressed int4")
    runner = load(tmp_path / "model", tmp_path, "moe")
    assert max(block_errors(runner, reference)) < 0.005
    ((reason, layers),) = reasons("moe_layers").items()
    assert layers == 4 and "the self-check failed" in reason


def test_new_weights_are_used_after_an_update(tmp_path):
    checkpoint(tmp_path / "model")
    reference = checkpoint(tmp_path / "new", seed=1)
    runner = load(tmp_path / "model", tmp_path)
    assert runner.weight_updater.update_weights_from_disk(str(tmp_path / "new"), "auto")[0]
    assert model_error(runner, reference) < 0.005
    assert (served("moe_blocks"), served("gdn_layers"), served("layer_projections")) == (4, 3, 11)


def test_new_fp8_codes_and_scales_are_used_after_an_update(tmp_path):
    checkpoint(tmp_path / "model", kind="fp8 by block")
    reference = checkpoint(tmp_path / "new", kind="fp8 by block", seed=1)
    runner = load(tmp_path / "model", tmp_path, "moe")
    assert runner.weight_updater.update_weights_from_disk(str(tmp_path / "new"), "auto")[0]
    assert max(block_errors(runner, reference)) < KINDS["fp8 by block"][1]
    assert served("moe_block") == 4
