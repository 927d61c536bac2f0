"""`norm_moe_block` is `add_rms_norm` and `moe_block`, and asks the cache for just the bytes that it should."""

from dataclasses import replace

import pytest
import torch
from helpers import CPU, assert_same, captured, no_sync, spaced

from tilestep import Unsupported, add_rms_norm, moe_block, norm_moe_block
from tilestep._runtime.plans import forget_plans
from tilestep.harness.families.block.normed_cases import NORM, NormedCase

CASE = NormedCase("", 3, 128, 64, 6, 2, format="fp8", shared=64, shared_weighted=True, padded=True, next_rows=40)


@pytest.mark.parametrize("tokens", [1, 3, 9])
def test_it_is_the_two_calls(off_ascend, tokens):
    given = replace(CASE, tokens=tokens).arguments(off_ascend.device, off_ascend.backend)
    normed, total = add_rms_norm(**{name: given[name] for name in (*NORM, "backend")})
    want = moe_block(normed, **{name: given[name] for name in given if name not in (*NORM, "next_weight")})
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
    given |= {name: spaced(given[name]) for name in ("x", "residual", "norm_weight", "next_weight")}
    out, total = spaced(want[0] * 0), spaced(want[1] * 0)
    norm_moe_block(**given, out=out, residual_out=total)
    torch.testing.assert_close((out, total), want)


@pytest.mark.interpreter
@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter shows a kernel's addresses")
def test_each_byte_that_is_fetched_ahead_is_asked_for_once(monkeypatch):
    """The router and the second product share `next_weight`, and each chosen expert's programs share its w2."""
    from tilestep._device import cache
    from tilestep.moe.matvec import kernel_matvec
    from tilestep.moe.normed import tiles

    asked = []

    def note(address, count, most, bulk):
        first, size = (int(each.handle.data.item()) for each in (address, count))
        assert first % 16 == 0 and size <= most
        asked.extend(range(first, first + size, 16))

    for module in (cache, kernel_matvec):
        monkeypatch.setattr(module, "prefetch_bytes", note)
    monkeypatch.setattr(tiles, "tuned_or", lambda default, key: replace(default, router_mib=1, down_mib=1))
    given = replace(CASE, tokens=1, padded=False, next_rows=9000).arguments(CPU, "triton")
    given["counts"] = torch.zeros(6, dtype=torch.int64)
    moe_block(
        add_rms_norm(**{name: given[name] for name in NORM})[0],
        given["router"],
        given["weights"],
        counts=given["counts"],
    )
    chosen = [given["weights"].w2[expert] for expert in given.pop("counts").nonzero()[:, 0]]
    forget_plans()
    norm_moe_block(**given)
    forget_plans()
    tensors = given["next_weight"], given["shared"].w2, *chosen
    assert sorted(asked) == sorted(a for t in tensors for a in range(t.data_ptr(), t.data_ptr() + t.nbytes, 16))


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
        (lambda given: {"next_weight": [1]}, "next_weight must be a tensor"),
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
