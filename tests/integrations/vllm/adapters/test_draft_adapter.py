"""The `draft` part on vLLM's own head and logits processor."""

from types import SimpleNamespace

import pytest
import torch
from compiles import watch_compiles
from helpers import assert_same
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.online import lm_head
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.spec_decode.eagle import utils

from tilestep.integrations.vllm import counts

VOCABULARY, HIDDEN = 1000, 64  # vLLM pads this vocabulary to 1,024 rows.


@pytest.fixture
def build(engine):
    def build(hidden=HIDDEN, **speculation):
        engine.speculative_config = SimpleNamespace(**{"method": "mtp", "draft_sample_method": "greedy", **speculation})
        head, drafter = ParallelLMHead(VOCABULARY, hidden, params_dtype=torch.float32), torch.nn.Module()
        head.weight.data.zero_()[:VOCABULARY].normal_()
        drafter.logits_processor = LogitsProcessor(VOCABULARY)
        return drafter, head

    return build


def picks(drafter, x):
    return drafter.logits_processor(drafter.lm_head, x).argmax(1)


@pytest.fixture
def copies(monkeypatch):
    """A CPU cannot run vLLM's quantised copies. These stand-ins pick the worst token, so that their use shows."""

    def negated(head, quantization):
        copy = ParallelLMHead(VOCABULARY, head.embedding_dim, params_dtype=torch.float32)
        copy.weight.data.copy_(-head.weight)
        return copy

    monkeypatch.setattr(utils, "quantized_lm_head_copy", negated)
    monkeypatch.setattr(type(ParallelLMHead(1, 1).quant_method), "apply", lambda _, head, x, bias: x @ head.weight.t())


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_the_drafter_picks_the_exact_heads_tokens_also_after_a_reload(start, build, copies, gpu_kernels, quantization):
    start("draft", backend="triton")
    (drafter, head), x = build(), torch.randn(16, HIDDEN)
    head.weight.data[:VOCABULARY, 0], x[:, 0] = -2, 50  # Every real logit is below the padding's.
    assert utils.share_target_lm_head(drafter, head, quantization) is drafter.lm_head
    with watch_compiles() as compiled:
        for _ in range(2):
            assert_same(picks(drafter, x), (x @ head.weight[:VOCABULARY].t()).argmax(1))
            head.weight.data[:VOCABULARY, 1:].normal_()
            lm_head.refresh_quantized_lm_heads(drafter)
    assert not compiled and (counts()["draft_heads"]["served"], counts()["shortlist_logits"]["served"]) == (1, 2)


def test_a_large_batch_takes_the_copy_that_was_asked_for(start, build, copies):
    start("all", backend="torch")
    (drafter, head), x = build(), torch.randn(17, HIDDEN)
    utils.share_target_lm_head(drafter, head, "fp8")
    exact = x @ head.weight[:VOCABULARY].t()
    assert_same(picks(drafter, x), exact.argmin(1))
    assert_same(picks(drafter, x[:16]), exact[:16].argmax(1))
    assert (counts()["shortlist_logits"]["served"], counts()["shortlist_logits"]["declined"]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"draft_sample_method": "probabilistic"}, "the drafts are sampled"),
        ({"method": "eagle3"}, "no MTP layer"),
        ({"hidden": 48}, "a multiple of 32"),
    ],
)
def test_a_head_that_we_do_not_take_is_shared_as_ever(start, build, options, reason):
    start("draft", backend="torch")
    drafter, head = build(**options)
    assert utils.share_target_lm_head(drafter, head, None) is head
    assert "_apply_head" not in vars(drafter.logits_processor)
    assert [reason in given for given in counts()["draft_heads"]["reasons"]] == [True]
