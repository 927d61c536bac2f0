"""`norm_moe_block` is `add_rms_norm` and `moe_block`."""

from dataclasses import replace

import pytest
import torch
from helpers import CPU, assert_same, captured, no_sync, spaced

from tilestep import Unsupported, add_rms_norm, moe_block, norm_moe_block
from tilestep.harness.families.block.normed_cases import NORM, NormedCase

CASE = NormedCase("", 3, 128, 64, 6, 2, format="fp8", shared=64, shared_weighted=True, padded=True)


@pytest.mark.parametrize("tokens", [1, 3, 9])
def test_it_is_the_two_calls(off_ascend, tokens):
    given = replace(CASE, tokens=tokens).arguments(off_ascend.device, off_ascend.backend)
    normed, total = add_rms_norm(**{name: given[name] for name in (*NORM, "backend")})
    want = moe_block(normed, **{name: given[name] for name in given if name not in NORM})
    got = norm_moe_block(**given)
    assert_same(got[1], total)
    torch.testing.assert_close(got[0], want, rtol=2**-7, atol=2**-7)


def test_a_nan_spoils_its_own_token_alone(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = norm_moe_block(**given)[0]
    given["residual"][2, 5] = torch.nan
    got = norm_moe_block(**given)[0]
    assert got[2].isnan().all()
    assert_same(got[:2], want[:2])


def test_any_strides_will_do(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = norm_moe_block(**given)
    given |= {name: spaced(given[name]) for name in ("x", "residual", "norm_weight")}
    out, total = spaced(want[0] * 0), spaced(want[1] * 0)
    norm_moe_block(**given, out=out, residual_out=total)
    torch.testing.assert_close((out, total), want)


def test_torch_compile_traces_it_whole():
    given = CASE.arguments(CPU)
    for got, want in zip(
        torch.compile(CASE.run, fullgraph=True, backend="aot_eager")(given), CASE.run(given), strict=True
    ):
        assert_same(got, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"residual": given["residual"][:2]}, "residual has shape"),
        (lambda given: {"residual": None}, "residual must be a tensor"),
        (lambda given: {"norm_weight": given["norm_weight"][:5]}, "norm_weight has shape"),
        (lambda given: {"eps": 0}, "eps is 0"),
        (lambda given: {"residual_out": given["residual"]}, "overlap"),
        (lambda given: {"out": given["x"]}, "overlap"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    given = CASE.arguments(CPU)
    with pytest.raises(Unsupported, match=message):
        norm_moe_block(**given | change(given))


@pytest.mark.gpu
def test_a_graph_follows_its_tokens(gpu):
    case = replace(CASE, tokens=1, padded=False)
    given, later = case.arguments(gpu.device), case.arguments(gpu.device, seed=1)
    graph, results = captured(lambda: norm_moe_block(**given))
    with no_sync():
        given["x"].copy_(later["x"])
        graph.replay()
    assert_same(results[0], norm_moe_block(**given)[0])
