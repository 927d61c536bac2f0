"""The screened head's best logits are the exact head's, even where its int8 copy is as wrong as it can be."""

import pytest
import torch
from helpers import CPU, assert_same, captured, no_sync, spaced

from tilestep import ScreenedHead, Unsupported, screened_logits
from tilestep.harness.families.linear.screen_cases import ScreenCase

CASE = ScreenCase("", 12, 256, 1200, dtype=torch.float32, rivals=4)


def head_and_x(where, seed=0):
    given = CASE.arguments(CPU, seed=seed)
    return ScreenedHead.quantize(given["weight"].to(where.device)), given["x"].to(where.device)


def exact(x, weight):
    return x.double() @ weight.double().t()


def copy_of(head):
    return head.codes * head.scales[:, None]


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_rescoring_finds_what_the_copy_misses(off_ascend, top_k):
    head, x = head_and_x(off_ascend)
    want = exact(x, head.weight).topk(top_k).indices
    assert not torch.equal(exact(x, copy_of(head)).topk(top_k).indices, want)
    logits = screened_logits(x, head, top_k, backend=off_ascend.backend)
    assert_same(logits.topk(top_k).indices, want)
    assert ((logits - exact(x, head.weight)).abs() > 1e-5).float().mean() > 0.9  # The rest were not read again.


def test_a_token_that_lies_along_two_rows_rounding_errors(off_ascend):
    """The copy puts row 5 too low and row 700 too high, each by nearly all of its radius."""
    head, _ = head_and_x(off_ascend)
    signs = torch.tensor([1.0, -1.0], device=off_ascend.device).repeat(128)
    codes = 20 * signs
    codes[0] = 127
    head.weight[5], head.weight[700] = codes + 0.499 * signs, codes + 0.502 * signs
    head.weight[[5, 700], 0] = 127
    head.weight[700, 1] += 1
    head.refresh()
    x = signs[None, :]
    rough, want = exact(x, copy_of(head))[0], exact(x, head.weight)[0]
    assert want.argmax() == 5 and rough[700] - rough[5] > 0.9 * x.norm() * (head.radii[5] + head.radii[700])
    assert screened_logits(x, head, backend=off_ascend.backend).argmax() == 5


def test_rows_that_tie_after_rounding_all_get_the_same_logit(off_ascend):
    """So a sampler breaks the tie as it does with the exact head."""
    weight, x = ScreenCase("", 1, 64, 900).arguments(CPU)["weight"] / 4, torch.zeros(1, 64, dtype=torch.bfloat16)
    weight[::30, 0], weight[::30, 1] = 1, torch.arange(30) / 32
    x[0, 0], x[0, 1] = 1, 1 / 64  # The logits 1 + 24 / 2,048 to 1 + 29 / 2,048 round to one value.
    x, weight = x.to(off_ascend.device), weight.to(off_ascend.device)
    logits = screened_logits(x, ScreenedHead.quantize(weight), backend=off_ascend.backend)
    want = exact(x, weight).bfloat16()
    ties = want == want.amax(1, keepdim=True)
    assert ties.sum() == 6
    assert_same(logits == logits.amax(1, keepdim=True), ties)


def test_logits_that_are_all_negative_and_a_huge_channel(off_ascend):
    head, x = head_and_x(off_ascend)
    head.weight[:, 0], x[:, 0] = -0.1, 300
    head.refresh()
    logits = screened_logits(x[:2], head, backend=off_ascend.backend)
    assert logits.max() < 0
    assert_same(logits.argmax(1), exact(x[:2], head.weight).argmax(1))


def test_a_nan_token_gives_nan_and_zeros_give_zeros(off_ascend):
    head, x = head_and_x(off_ascend)
    want = screened_logits(x[:4], head, backend=off_ascend.backend)
    x[1, 7], x[2] = torch.nan, 0
    got = screened_logits(x[:4], head, backend=off_ascend.backend)
    assert got[1].isnan().all() and not got[2].any()
    assert_same(got[[0, 3]], want[[0, 3]])


def test_a_row_with_a_nan_or_of_zeros_spoils_no_other(off_ascend):
    head, x = head_and_x(off_ascend)
    head.weight[3, 9], head.weight[4] = torch.nan, 0
    head.refresh()
    logits = screened_logits(x[:3], head, backend=off_ascend.backend)
    assert logits[:, 3].isnan().all() and not logits[:, 4].any()
    assert_same(logits.nan_to_num(-99).argmax(1), exact(x[:3], head.weight).nan_to_num(-99).argmax(1))


def test_any_strides_of_x_the_weight_and_out_will_do(off_ascend):
    head, x = head_and_x(off_ascend)
    want = screened_logits(x[:3], head, backend=off_ascend.backend)
    head, out = head._replace(weight=spaced(head.weight)), spaced(want * 0)
    torch.testing.assert_close(screened_logits(spaced(x[:3]), head, out=out, backend=off_ascend.backend), want)


def test_torch_compile_traces_it_whole():
    given = CASE.arguments(CPU)
    assert_same(torch.compile(CASE.run, fullgraph=True, backend="aot_eager")(given), CASE.run(given))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda head, x: ScreenedHead.quantize(head.weight[:, :48]), "expected a multiple of 32"),
        (lambda head, x: screened_logits(x, head, 0), "top_k is 0; expected 1 to 64"),
        (lambda head, x: screened_logits(x, head, 65), "top_k is 65; expected 1 to 64"),
        (lambda head, x: screened_logits(x, head, 2.0), "top_k must be an int"),
        (lambda head, x: screened_logits(x.half(), head), "x has dtype float16; expected float32"),
        (lambda head, x: screened_logits(x, head.weight), "head must be a ScreenedHead"),
        (lambda head, x: screened_logits(x, head._replace(radii=spaced(head.radii))), "not contiguous"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(call, message):
    given = CASE.arguments(CPU)
    with pytest.raises(Unsupported, match=message):
        call(ScreenedHead.quantize(given["weight"]), given["x"])


@pytest.mark.gpu
def test_a_graph_follows_a_refresh(gpu):
    head, x = head_and_x(gpu)
    graph, logits = captured(lambda: screened_logits(x, head))
    head.weight.copy_(head.weight.flip(0))
    with no_sync():
        head.refresh()
        graph.replay()
    assert_same(logits.argmax(1), exact(x, head.weight).argmax(1))
