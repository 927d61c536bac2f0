"""A head is served only if the engine's logits are a plain product with its weight."""

import pytest
import torch
import torch.nn.functional as F

from tilestep import Unsupported
from tilestep.integrations.common.head import Head
from tilestep.integrations.common.layers import HeadLayer
from tilestep.integrations.common.policy import Card, Policy


@pytest.fixture
def weight():
    return torch.randn(300, 64, generator=torch.Generator().manual_seed(0)).bfloat16() / 50


def head_of(weight):
    return Head(weight, HeadLayer(hidden_size=64), Policy(engine="vLLM", card=Card("cpu"), force=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits * 0.9,
        lambda logits: (logits / 30).tanh() * 30,
        lambda logits: logits.index_fill(1, torch.tensor([7]), -torch.inf),
        lambda logits: logits.float(),
        lambda logits: logits[:, :290],
    ],
    ids=["a scale", "a cap", "a mask", "another dtype", "fewer rows"],
)
def test_a_model_that_does_more_is_refused(weight, change):
    head = head_of(weight)
    head.prove(lambda x: F.linear(x, weight))
    with pytest.raises(Unsupported, match="does more to its logits"):
        head.prove(lambda x: change(F.linear(x, weight)))


def test_a_stale_copy_is_refused_until_it_is_refreshed(weight):
    head = head_of(weight)
    weight.neg_()
    with pytest.raises(Unsupported, match="our best logits differ"):
        head.prove(lambda x: F.linear(x, weight))
    head.refresh(weight)
    head.prove(lambda x: F.linear(x, weight))
