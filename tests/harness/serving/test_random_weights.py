"""The embeddings and the head of `serve-bench`'s random models, at Qwen3.5-35B's width and with its router's sizes."""

import pytest
import torch

from tilestep import Projection
from tilestep.harness.serving.random_weights import draw_embeddings, draw_head, redraw

TOKENS, HIDDEN, EXPERTS, TOP_K = 8192, 2048, 256, 8


@pytest.fixture(scope="module")
def embeddings():
    draw_embeddings(table := torch.empty(TOKENS, HIDDEN), 1)
    return table


@pytest.mark.parametrize(("tokens", "published"), [(2, 12.7), (4, 19.9), (8, 31.6)])
def test_neighbouring_tokens_share_experts_as_in_a_trained_model(embeddings, tokens, published):
    """Uniform routing would give 15.8, 30.2 and 57.4."""
    routers = torch.randn(8, HIDDEN, EXPERTS, generator=torch.Generator().manual_seed(5))
    steps = (
        (embeddings.view(-1, 64, HIDDEN)[:, :8].flatten(0, 1) @ routers).topk(TOP_K).indices.view(-1, tokens * TOP_K)
    )
    assert sum(len(step.unique()) for step in steps) / len(steps) == pytest.approx(published, rel=0.12)


@pytest.mark.parametrize(("codes", "scale"), [("weight", "weight_scale_2"), ("weight_packed", "weight_global_scale")])
def test_an_nvfp4_matrix_keeps_the_size_of_its_inputs(codes, scale):
    linear, scales = torch.nn.Module(), torch.zeros(64, 32).to(torch.float8_e4m3fn)
    tensors = {codes: torch.zeros(64, 256, dtype=torch.uint8), "weight_scale": scales, scale: torch.zeros(1)}
    linear.input_size = 512
    for name, tensor in tensors.items():
        setattr(linear, name, torch.nn.Parameter(tensor, requires_grad=False))
    redraw(linear, 1)
    assert Projection.from_checkpoint(tensors).dequantize().std() * 512**0.5 == pytest.approx(1, abs=0.1)


def test_an_int4_matrix_favours_no_direction():
    linear = torch.nn.Module()
    tensors = {"weight_packed": torch.zeros(256, 640, dtype=torch.int32), "weight_scale": torch.zeros(256, 40)}
    linear.input_size = 5120
    for name, tensor in tensors.items():
        setattr(linear, name, torch.nn.Parameter(tensor, requires_grad=False))
    redraw(linear, 1)
    weight = Projection.from_checkpoint({**tensors, "weight_shape": torch.tensor([256, 5120])}).dequantize()
    assert weight.std() * 5120**0.5 == pytest.approx(1, abs=0.1)
    assert weight.sum(1).square().mean().sqrt() == pytest.approx(1, abs=0.2)


def test_the_head_goes_on_to_the_next_token_although_the_layers_add_as_much_again(embeddings):
    random = torch.Generator().manual_seed(7)
    draw_head(head := torch.empty(TOKENS, HIDDEN), random)
    tokens = torch.arange(0, TOKENS - 1, 41)
    states = (embeddings[tokens] + torch.randn(len(tokens), HIDDEN, generator=random)) / 2**0.5
    logits = states @ head.t()
    assert (logits.argmax(1) == tokens + 1).float().mean() > 0.98 and logits.std() == pytest.approx(1, abs=0.05)
