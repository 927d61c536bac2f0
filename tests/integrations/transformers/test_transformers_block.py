"""Whole MoE blocks: ours equals transformers' own, and steps aside whenever someone needs that to run."""

import copy

import pytest
import torch
from tiny_models import generated_logits, logits, prompts, relative_error, structure, tiny

from tilestep import ExpertWeights, Router, moe_block
from tilestep.integrations.transformers import patch

BLOCKS = ["model.layers.0.mlp", "model.layers.1.mlp"]
KINDS = [
    ("qwen3_next", {}),
    ("qwen3_next", {"norm_topk_prob": False}),
    ("qwen3_5_moe_text", {}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("deepseek_v3", {"routed_scaling_factor": 2.5}),
    ("deepseek_v3", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
]


def hidden_states(device="cpu"):
    return torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(("kind", "options"), KINDS)
@torch.no_grad()
def test_the_block_equals_transformers_own_in_fp32(where, kind, options):
    model = tiny(kind, **options).to(where.device)
    block, x = model.get_submodule(BLOCKS[1]), hidden_states(where.device)
    want, before = block(x), structure(model)
    handle = patch(model, backend=where.backend)
    torch.testing.assert_close(block(x), want)
    assert handle.blocks == BLOCKS and handle.block_calls == {"block": 1} and not handle.blocks_handed_back
    assert handle.calls["moe"] == 1 and set(handle.calls) == {"conv", "moe"} and not set(BLOCKS) & set(handle.replaced)
    handle.undo()
    assert structure(model) == before


@torch.no_grad()
def test_gpt_oss_is_a_softmax_router_with_a_bias(where):
    """It takes the softmax of the best logits, which is the renormalised softmax of them all."""
    mlp, x = tiny("gpt_oss").to(where.device).get_submodule(BLOCKS[0]), hidden_states(where.device)
    experts, router = mlp.experts, Router(mlp.router.weight, 2, bias=mlp.router.bias.normal_())
    biases = {"w13_bias": experts.gate_up_proj_bias, "w2_bias": experts.down_proj_bias}
    weights = ExpertWeights(experts.gate_up_proj.mT, experts.down_proj.mT, **biases, interleaved=True)
    got = moe_block(x.flatten(0, 1), router, weights, activation="swigluoai", backend=where.backend)
    torch.testing.assert_close(got, mlp(x)[0].flatten(0, 1))


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "deepseek_v3"])
def test_generation_keeps_its_logits(kind):
    model = tiny(kind)
    want = generated_logits(model, prompts(6, 3))
    handle = patch(model)
    torch.testing.assert_close(generated_logits(model, prompts(6, 3)), want)
    assert handle.block_calls["block"] == handle.calls["moe"] == 8


@torch.no_grad()
def test_router_logits_come_when_they_are_asked_for_and_only_then():
    model, tokens = tiny("qwen3_next"), prompts(4)
    want = model(tokens, output_router_logits=True).router_logits
    handle = patch(model)
    torch.testing.assert_close(model(tokens, output_router_logits=True).router_logits, want)
    assert handle.blocks_handed_back == {"router logits are asked for": 2} and not handle.handed_back
    model(tokens, output_hidden_states=True)
    assert handle.block_calls == {"block": 2} and handle.calls["moe"] == 4


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _double(module):
    stock = module.forward
    module.forward = lambda *arguments: 2 * stock(*arguments)


CHANGES = {
    "a hook": lambda block: block.shared_expert.up_proj.register_forward_hook(lambda module, given, out: 2 * out),
    "has a hook": lambda block: block.experts.register_forward_pre_hook(lambda module, given: (-given[0], *given[1:])),
    "an adapter": lambda block: setattr(block.shared_expert.up_proj, "__class__", Doubled),
    "gate is not a plain": lambda block: setattr(block.shared_expert_gate, "__class__", Doubled),
    "replaced the forward": lambda block: _double(block.shared_expert),
    "was replaced": lambda block: setattr(block, "shared_expert", torch.nn.Identity()),
    "another activation": lambda block: setattr(block.shared_expert, "act_fn", torch.nn.ReLU()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_block_that_is_changed_after_the_patch_runs_its_own_parts(reason):
    model, reference = tiny("qwen3_next"), tiny("qwen3_next")
    handle = patch(model)
    for each in (model, reference):
        CHANGES[reason](each.get_submodule(BLOCKS[0]))
    torch.testing.assert_close(logits(model), logits(reference))
    (given,) = handle.blocks_handed_back
    assert reason in given and handle.block_calls == {"block": 1} and handle.calls["moe"] == 2


def test_it_follows_weights_and_settings_that_change_behind_its_back():
    model, reference = tiny("deepseek_v3"), tiny("deepseek_v3")
    handle = patch(model)
    logits(model)
    for block in (each.get_submodule(BLOCKS[0]) for each in (model, reference)):
        block.shared_experts.up_proj.weight.data *= 3  # As when an adapter is merged.
        block.gate.top_k, block.gate.routed_scaling_factor = 2, 4
    torch.testing.assert_close(logits(copy.deepcopy(model)), logits(reference))
    assert not handle.blocks_handed_back


@pytest.mark.parametrize("blocks", [None, (32, 32)])
@torch.no_grad()
def test_an_fp8_shared_expert_is_served_in_fp8(blocks):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = tiny("qwen3_next", shared_expert_intermediate_size=48)
    block, x = model.get_submodule(BLOCKS[0]), hidden_states()
    mlp, want = block.shared_expert, block(x)
    for index, (name, linear) in enumerate(list(mlp.named_children())[:3]):
        narrow = FP8Linear(linear.in_features, linear.out_features, blocks)
        narrow.weight_scale_inv.fill_(2.0 ** -(6 + index))
        narrow.weight.copy_(linear.weight * 2.0 ** (6 + index))
        setattr(mlp, name, narrow)
    handle = patch(model)
    assert 1e-3 < relative_error(block(x), want) < 0.06 and handle.block_calls == {"block": 1}


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
@torch.no_grad()
def test_a_block_compiles_whole(kind):
    model = tiny(kind)
    block, x, graphs = model.get_submodule(BLOCKS[0]), hidden_states(), []
    want = block(x)
    patch(model)
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(x), want)
    assert "tilestep.moe_block" in graphs[0].code


def test_a_gradient_of_the_router_alone_is_refused_too():
    model = tiny("qwen3_moe").requires_grad_(False)
    model.get_submodule(BLOCKS[0]).gate.requires_grad_(True)
    patch(model)
    with pytest.raises(RuntimeError, match="inference only"):
        model(prompts(3)).logits.sum().backward()
