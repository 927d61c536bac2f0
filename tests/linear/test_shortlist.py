"""The drafts' head picks the exact head's token, where its 4-bit copy alone would not."""

import pytest
import torch
from helpers import CPU, assert_same, captured, no_sync, spaced

from tilestep import ShortlistHead, Unsupported, shortlist_logits
from tilestep.harness.families.linear.head_cases import HeadCase

CASE = HeadCase("", 24, 256, 600, torch.float32, rivals=4)


def head_and_x(where, seed=0):
    """The margins miss about one such token in 5,000, so every device gets the same ones."""
    given = CASE.arguments(CPU, seed=seed)
    return ShortlistHead.quantize(given["weight"].to(where.device)), given["x"].to(where.device)


def exact_picks(x, weight):
    return (x.double() @ weight.double().t()).argmax(1)


@pytest.mark.parametrize("seed", range(3))
def test_the_rescoring_finds_what_the_copy_misses(off_ascend, seed):
    head, x = head_and_x(off_ascend, seed)
    copy = torch.cat([head.codes >> 4, head.codes << 4 >> 4], 1) * head.scales[:, None]
    assert (copy - head.weight).abs().le(head.scales[:, None] * 0.501).all()
    assert not torch.equal(exact_picks(x, copy), exact_picks(x, head.weight))
    assert_same(shortlist_logits(x, head, backend=off_ascend.backend).argmax(1), exact_picks(x, head.weight))


def test_logits_that_are_all_negative_and_a_huge_channel(off_ascend):
    head, x = head_and_x(off_ascend)
    head.weight[:, 0], x[:, 0] = -0.1, 300
    head.refresh()
    logits = shortlist_logits(x, head, backend=off_ascend.backend)
    assert logits.max() < 0
    assert_same(logits.argmax(1), exact_picks(x, head.weight))


def test_a_nan_token_gives_nan_and_zeros_give_zeros(off_ascend):
    head, x = head_and_x(off_ascend)
    want = shortlist_logits(x[:4], head, backend=off_ascend.backend)
    x[1, 7], x[2] = torch.nan, 0
    got = shortlist_logits(x[:4], head, backend=off_ascend.backend)
    assert got[1].isnan().all() and not got[2].any()
    assert_same(got[[0, 3]], want[[0, 3]])


def test_any_strides_of_x_the_weight_and_out_will_do(off_ascend):
    head, x = head_and_x(off_ascend)
    want = shortlist_logits(x[:3], head, backend=off_ascend.backend)
    head, out = head._replace(weight=spaced(head.weight)), spaced(want * 0)
    torch.testing.assert_close(shortlist_logits(spaced(x[:3]), head, out=out, backend=off_ascend.backend), want)


def test_torch_compile_traces_it_whole():
    given = CASE.arguments(CPU)
    assert_same(torch.compile(CASE.run, fullgraph=True, backend="aot_eager")(given), CASE.run(given))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda head, x: ShortlistHead.quantize(head.weight[:, :48]), "expected a multiple of 32"),
        (lambda head, x: ShortlistHead.quantize(head.weight[:0]), "the size of the vocabulary is 0"),
        (lambda head, x: shortlist_logits(x.half(), head), "x has dtype float16; expected float32"),
        (lambda head, x: shortlist_logits(x, head.weight), "head must be a ShortlistHead"),
        (lambda head, x: shortlist_logits(x, head._replace(codes=spaced(head.codes))), "not contiguous"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(call, message):
    given = CASE.arguments(CPU)
    with pytest.raises(Unsupported, match=message):
        call(ShortlistHead.quantize(given["weight"]), given["x"])


@pytest.mark.gpu
def test_a_graph_follows_a_refresh(gpu):
    head, x = head_and_x(gpu)
    graph, logits = captured(lambda: shortlist_logits(x, head))
    head.weight.copy_(head.weight.flip(0))
    with no_sync():
        head.refresh()
        graph.replay()
    assert_same(logits.argmax(1), exact_picks(x, head.weight))
