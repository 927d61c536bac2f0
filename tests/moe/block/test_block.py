"""The whole block: it is `route` and then `fused_moe`, however its launches are folded."""

from dataclasses import replace

import pytest
import torch
from helpers import CPU, NAN, assert_same, captured, cloned, spaced
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import Router, fused_moe, moe_block, route, warmup
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import forget_plans
from tilestep.formats import FORMATS
from tilestep.harness.families.block.cases import BlockCase, Routing
from tilestep.harness.families.block.tables import benchmarks
from tilestep.moe.matvec.tiles import MatvecShape

GATED = BlockCase("", 5, 96, 48, 6, 2, shared=32, shared_weighted=True, ragged=True)


@pytest.mark.parametrize("tokens", [1, 16, 17, 70])
def test_int8_has_the_bits_of_the_two_calls(where, tokens):
    given = replace(GATED, tokens=tokens, shared_weighted=False).arguments(where.device, where.backend)
    layer = cloned({name: value for name, value in given.items() if name != "router"})
    ids, weights = route(given["x"], given["router"], active_mask=given["active_mask"], backend=where.backend)
    want = fused_moe(topk_ids=ids, topk_weights=weights, **layer)
    assert_same((moe_block(**given), given["counts"]), (want, layer["counts"]))


@st.composite
def cases(draw):
    formats = st.sampled_from(["float", "int8", "fp8", "fp8_block 32 32", "int4 32 1", "nvfp4"])
    shared, sizes = draw(st.sampled_from([0, 32, 96])), st.sampled_from([32, 96, 160])
    return BlockCase(
        "", draw(st.sampled_from([1, 2, 9, 16, 19, 35])), draw(sizes), draw(sizes), 4, draw(st.integers(1, 3)),
        format=draw(formats), shared=shared, shared_format=draw(st.none() | formats), biased=draw(st.booleans()),
        shared_weighted=bool(shared) and draw(st.booleans()), ragged=draw(st.booleans()), ranks=draw(st.integers(1, 2)),
        routing=Routing(draw(st.sampled_from(["softmax", "sigmoid"])), groups=(2, 2)),
    )  # fmt: skip


def test_any_pair_of_formats_matches_the_oracle(gpu_kernels):
    @settings(max_examples=12)
    @given(cases())
    def check(case):
        case.verify(gpu_kernels.device, gpu_kernels.backend)

    check()


@pytest.mark.parametrize("shared_format", FORMATS)
def test_a_few_tokens_take_four_launches_with_any_shared_expert(gpu_kernels, shared_format, monkeypatch):
    launches, case = [], replace(GATED, tokens=8, hidden=128, shared=128, shared_format=shared_format)
    monkeypatch.setattr(Pipeline, "build", lambda one: launches.extend(one.launches) or (lambda *call: None))
    try:
        forget_plans()
        case.run(case.arguments(gpu_kernels.device, gpu_kernels.backend))
    finally:
        forget_plans()
    assert len(launches) == 4


@pytest.mark.parametrize("tokens", [3, 20])
def test_it_works_in_place_and_with_any_strides(where, tokens):
    given = replace(GATED, tokens=tokens).arguments(where.device, where.backend)
    want = moe_block(**given)
    odd = {name: spaced(given[name]) for name in ("x", "active_mask", "counts")}
    gate = spaced(given["shared_gate"][0])
    assert_same(moe_block(**{**given, **odd, "shared_gate": gate}, out=spaced(want * NAN)), want)
    assert moe_block(**given, out=given["x"]) is given["x"]
    assert_same(given["x"], want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 600])
def test_a_graph_replays_with_new_tokens_and_the_same_bits_every_time(gpu, tokens):
    """At a real size, so that the programs which meet at a counter are on many cores."""
    case = replace(benchmarks(on_gpu=True, quick=True)[0], tokens=tokens, experts=32, ragged=True)
    given = case.arguments(gpu.device)
    graph, result = captured(lambda: case.run(given))
    for seed in (1, 2):
        new = case.arguments(gpu.device, seed=seed)
        for name in ("x", "active_mask"):
            given[name].copy_(new[name])
        graph.replay()
        case.compare(given, result, case.expected(given))
        first = result.clone()
        for _ in range(300):
            graph.replay()
            assert torch.equal(result, first)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"router": None}, TypeError, "router must be a Router"),
        ({"x": "text"}, TypeError, "x must be a tensor"),
        ({"shared": None}, ValueError, "shared_gate is given, but there is no shared expert"),
        (
            {"shared_gate": torch.zeros(96, 1)},
            ValueError,
            r"shared_gate has shape \[96, 1\]; expected \[96\] or \[1, 96\]",
        ),
        ({"router": Router(torch.zeros(3, 96), 2)}, ValueError, "weights has 6 experts and router has 3"),
        ({"expert_map": torch.zeros(5, dtype=torch.int32)}, ValueError, r"expert_map has shape \[5\]; expected \[6\]"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
    ],
)
def test_a_wrong_call_is_refused_before_any_write(changes, error, message):
    given = GATED.arguments(CPU)
    with pytest.raises(error, match=message):
        moe_block(**{**given, **changes})
    assert (given["counts"] == -7).all()


def test_out_may_not_overlap_the_router():
    given = replace(GATED, tokens=6).arguments(CPU)
    with pytest.raises(ValueError, match=r"out overlaps router\.weight"):
        moe_block(**given, out=given["router"].weight)


def test_warmup_refuses_what_would_warm_another_layer():
    given = GATED.arguments(CPU)
    with pytest.raises(ValueError, match="top_k is 3; expected the router's, 2"):
        warmup(given["weights"], 3, router=given["router"])
    with pytest.raises(ValueError, match="shared_gate is given, but there is no router"):
        warmup(given["weights"], 2, shared=given["shared"], shared_gate=given["shared_gate"])


@pytest.mark.parametrize(("top_k", "most_tokens"), [(8, 4), (10, 1)])
def test_several_tokens_take_the_matrix_vector_kernels_only_with_few_hidden_values(top_k, most_tokens):
    shape = MatvecShape(hidden=2048, intermediate=512, top_k=top_k, bits=8)
    assert [tokens for tokens in range(1, 9) if shape.suits(FORMATS["fp8"], tokens)] == list(range(1, most_tokens + 1))
