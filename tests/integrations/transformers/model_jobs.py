"""What each rank does in test_transformers_ranks.py."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from tiny_models import generated_logits, prompts, tiny

from tilestep.integrations.transformers import patch

KEPT = "model.layers.1"


def _model(**options):
    return tiny("qwen3_next", **options).bfloat16()


def methods_by_phase(variable):
    """The methods of each layer in a long prefill, and in decoding. The logits must be those of one rank."""
    rank, alone, spread = dist.get_rank(), _model(), _model()
    for name, operator in patch(alone, "w8a8", keep_float=[KEPT]).replaced.items():
        if operator == "moe":  # With a hook it keeps transformers' router, as a model that is spread over ranks does.
            alone.get_submodule(name).register_forward_hook(lambda *arguments: None)
    with mock.patch.dict(os.environ, {"VLLM_ASCEND_ENABLE_FUSED_MC2": variable or ""}):
        os.environ.pop("TILESTEP_FUSED_MC2", None)
        if variable is None:
            del os.environ["VLLM_ASCEND_ENABLE_FUSED_MC2"]
        handle = patch(spread, "w8a8", group=dist.group.WORLD, keep_float=[KEPT])

    def used():
        found = [{method.name: calls for method, calls in layer.items()} for layer in handle.methods.values()]
        for layer in handle.methods.values():
            layer.clear()
        return found

    # Only one rank's prompt is over the capacity. The first call is made in inference mode, and later ones are not.
    tokens = prompts(3 if rank else 300, seed=rank)
    with torch.inference_mode():
        assert_same(spread(tokens).logits, alone(tokens).logits)
    prefill = used()
    tokens = prompts(*((4, 2, 6) if rank else (5,)), seed=rank)
    assert_same(generated_logits(spread, tokens), generated_logits(alone, tokens))
    return prefill, used()


def matches_stock_in_float():
    """One rank finishes first, and goes on serving the other."""
    rank, model = dist.get_rank(), tiny("qwen3_next")
    tokens, steps = prompts(4 + rank, 2, seed=rank), 2 + 3 * rank
    want = generated_logits(model, tokens, steps)
    whole = model.model.layers[0].mlp.experts.gate_up_proj.detach().clone()
    handle = patch(model, group=dist.group.WORLD)
    torch.testing.assert_close(generated_logits(model, tokens, steps, synced_gpus=True), want)
    experts = model.model.layers[0].mlp.experts
    assert_same(experts.w13, whole[2 * rank : 2 * rank + 2])
    assert experts.w13.untyped_storage().nbytes() == whole.nbytes // 2 and not list(experts.parameters())
    with pytest.raises(RuntimeError, match="cannot be undone"):
        handle.undo()
    # New tensors, as after a move to a GPU.
    assert generated_logits(model.bfloat16(), tokens).isfinite().all()


def refusal(sizes, options):
    """This rank's message, with its own model and options. The model must be as it was."""
    model = _model(**sizes[dist.get_rank()])
    before = [type(module) for module in model.modules()], list(model.state_dict())
    with pytest.raises(ValueError) as refused:
        patch(model, "w8a8", group=dist.group.WORLD, **options[dist.get_rank()])
    assert ([type(module) for module in model.modules()], list(model.state_dict())) == before
    return str(refused.value)
