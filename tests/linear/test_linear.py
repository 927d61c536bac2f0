"""The residual add, the norm and the projections, against PyTorch's own and on awkward arguments."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, NAN, assert_same, captured, spaced
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import BackendError, Projection, add_rms_norm, norm_linear
from tilestep.harness.families.delta.tables import QWEN
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.tables import around_delta_rule

MIXED = LinearCase("", 3, 256, [(136, "fp8_block"), (8, "float")])


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("gemma", [False, True])
def test_it_equals_pytorchs_norm_and_linear(off_ascend, tokens, gemma):
    torch.manual_seed(0)
    x, residual, weight, (scale, bias) = (
        torch.randn(rows, 96, device=off_ascend.device) for rows in (tokens, tokens, 96, 2)
    )
    options = {"residual": residual, "gemma": gemma, "backend": off_ascend.backend}
    normed = F.rms_norm(x + residual, (96,), scale + gemma, 1e-6)
    torch.testing.assert_close(add_rms_norm(x, scale, **options), (normed, x + residual))
    (got,), total = norm_linear(x, [Projection(weight / 10, bias=bias)], scale, **options)
    torch.testing.assert_close((got, total), (F.linear(normed, weight / 10, bias), x + residual))


@st.composite
def cases(draw):
    formats = st.sampled_from(["float", "int8", "fp8", "fp8_block", "fp8_block 32 64"])
    projections = draw(st.lists(st.tuples(st.sampled_from([24, 64, 130]), formats), max_size=3))
    flags = {name: draw(st.booleans()) for name in ("added", "gemma", "biased")}
    tokens, hidden = draw(st.sampled_from([1, 2, 17, 65])), draw(st.sampled_from([72, 256, 768]))
    return LinearCase("", tokens, hidden, projections, normed=not projections or draw(st.booleans()), **flags)


def test_any_mix_of_formats_matches_the_oracle(off_ascend):
    @settings(max_examples=12)
    @given(cases())
    def check(case):
        case.verify(off_ascend.device, off_ascend.backend)

    check()


@pytest.mark.parametrize("tokens", [1, 3])
def test_any_strides_give_the_same_result(off_ascend, tokens):
    given = replace(MIXED, tokens=tokens).arguments(off_ascend.device, off_ascend.backend)
    want = norm_linear(**given)
    odd = {name: spaced(given[name]) for name in ("x", "residual", "norm_weight")}
    out, total = [spaced(each * NAN) for each in want[0]], spaced(want[1] * NAN)
    got = norm_linear(**given | odd, out=out, residual_out=total)
    assert got[0][1] is out[1] and got[1] is total
    assert_same(got, want)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_transposed_weight_and_one_scale_for_all_rows_are_used_where_they_lie(off_ascend, tokens):
    case = LinearCase("", tokens, 512, [(40, "fp8")])
    given = case.arguments(off_ascend.device, off_ascend.backend)
    weight, scale = given["projections"][0].weight.t().contiguous().t(), off_ascend.floats([0.01]).expand(40)
    given["projections"] = [Projection(weight, scale)]
    case.compare(given, case.run(given), case.expected(given))


@pytest.mark.parametrize("format", ["float", "int8", "fp8", "fp8_block"])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("normed", [False, True])
def test_a_nan_stays_in_its_own_token(off_ascend, format, tokens, normed):
    """With no norm, the NaN is one value among finite ones when it reaches the quantiser."""
    case = replace(MIXED, tokens=tokens, projections=[(40, format)], normed=normed, added=normed)
    given = case.arguments(off_ascend.device, off_ascend.backend)
    want, _ = norm_linear(**given)
    given["residual" if normed else "x"][tokens // 2, 7] = want[0][tokens // 2] = NAN
    assert_same(norm_linear(**given)[0], want)


def test_the_norm_spreads_a_nan_over_its_own_token(off_ascend):
    given = LinearCase("", 3, 200).arguments(off_ascend.device, off_ascend.backend)
    normed, total = add_rms_norm(**given)
    given["x"][1, 7] = normed[1] = total[1, 7] = NAN
    assert_same(add_rms_norm(**given), (normed, total))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_a_graph_replays_with_new_tokens_and_the_same_bits_every_time(gpu, tokens):
    for case in around_delta_rule(2048, QWEN, "fp8_block", tokens):
        given = case.arguments(gpu.device)
        graph, result = captured(lambda case=case, given=given: case.run(given))
        given["x"].copy_(case.arguments(gpu.device, seed=1)["x"])
        graph.replay()
        case.compare(given, result, case.expected(given))
        first = result[0][0].clone()
        for _ in range(100):
            graph.replay()
            assert torch.equal(result[0][0], first)


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": "text"}, TypeError, "x must be a tensor"),
        ({"projections": half(8, 256)}, TypeError, "projections must be a list of Projection, got Tensor"),
        ({"projections": [half(8, 256)]}, TypeError, "projections must hold only Projection, got Tensor"),
        ({"projections": []}, ValueError, "projections has 0 entries; expected 1 to 4"),
        ({"projections": [Projection(half(8, 64))]}, ValueError, r"projections\[0\] has 64 inputs; expected 256"),
        ({"projections": [Projection(torch.zeros(8, 256))]}, TypeError, "has dtype float32; expected x's, bfloat16"),
        ({"norm_weight": half(64)}, ValueError, r"norm_weight has shape \[64\]; expected \[256\]"),
        ({"residual": half(2, 256)}, ValueError, r"residual has shape \[2, 256\]; expected \[3, 256\]"),
        ({"residual": None}, ValueError, "residual_out is given, but there is no residual"),
        ({"out": half(3, 136)}, TypeError, "out must be a list with a tensor for each projection"),
        ({"out": [half(3, 136)]}, ValueError, "out has 1 entries; expected one for each of the 2 projections"),
        ({"out": [half(3, 136), half(3, 9)]}, ValueError, r"out\[1\] has shape \[3, 9\]; expected \[3, 8\]"),
        ({"eps": 0}, ValueError, "eps is 0; expected a finite number above 0"),
        ({"gemma": "yes"}, TypeError, "gemma must be True or False"),
        ({"backend": "ascend"}, BackendError, "ascend"),
    ],
)
def test_a_wrong_call_is_refused_before_any_write(changes, error, message):
    total = half(3, 256)
    with pytest.raises(error, match=message):
        norm_linear(**MIXED.arguments(CPU) | changes, residual_out=total)
    assert not total.any()


def test_the_sum_may_not_overwrite_the_residual():
    given = MIXED.arguments(CPU)
    with pytest.raises(ValueError, match="residual_out overlaps residual"):
        norm_linear(**given, residual_out=given["residual"])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Projection(half(8)), ValueError, r"weight has shape \[8\]; expected \[outputs, inputs\]"),
        (lambda: Projection(half(8, 8), torch.ones(8)), ValueError, "scale is given; with a float weight"),
        (lambda: Projection(half(8, 8).to(torch.int8)), TypeError, "scale must be a tensor"),
        (
            lambda: Projection(half(200, 8).to(torch.float8_e4m3fn), torch.ones(1, 1), block_shape=(128, 128)),
            ValueError,
            r"scale has shape \[1, 1\]; expected \[2, 1\]",
        ),
        (lambda: Projection.quantize(half(8, 128), "int4"), ValueError, "format is 'int4'"),
    ],
)
def test_a_wrong_projection_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(("format", "bound"), [("float", 0), ("int8", 0.01), ("fp8", 0.04), ("fp8_block", 0.04)])
def test_quantising_keeps_the_weight(format, bound):
    weight = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    projection = Projection.quantize(weight, format)
    assert projection.format == format and (projection.dequantize() - weight).norm() <= bound * weight.norm()


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_bias_is_added_before_the_sum_is_rounded(tokens):
    """257 is not a bf16."""
    weight, bias = torch.tensor([[256.0, 1]]).bfloat16(), torch.tensor([-256.0]).bfloat16()
    (y,), _ = norm_linear(torch.ones(tokens, 2).bfloat16(), [Projection(weight, bias=bias)])
    assert y.tolist() == [[1]] * tokens
