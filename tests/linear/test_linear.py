"""The residual add, the norm and the projections, against PyTorch's own and on awkward arguments."""

from copy import deepcopy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, NAN, assert_same, captured, spaced
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import BackendError, ExpertWeights, Projection, add_rms_norm, norm_linear
from tilestep._runtime.plans import forget_plans
from tilestep.formats import FORMATS
from tilestep.harness.families.delta.tables import QWEN
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.tables import around_delta_rule, dense_27b
from tilestep.linear.tiles import LinearShape, StripTiles

MIXED = LinearCase("", 3, 256, [(136, "fp8_block"), (8, "float")])
FOUR_BITS = ["int4", "int4 16 1", "int4 -1 0", "mxfp4", "nvfp4"]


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


@pytest.mark.parametrize("tokens", [1, 5])
def test_swiglu_equals_pytorchs_mlp(off_ascend, tokens):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, 2 * 1100, device=off_ascend.device), torch.randn(24, 1100, device=off_ascend.device)
    (got,), total = norm_linear(x, [Projection(weight / 33)], swiglu=True, backend=off_ascend.backend)
    torch.testing.assert_close(got, F.linear(F.silu(x[:, :1100]) * x[:, 1100:], weight / 33))
    assert total is x


@pytest.mark.parametrize(("columns", "message"), [(65, "a gate half and an up half"), (64, "32, as each half of x")])
def test_swiglu_needs_two_halves_that_fit_the_projection(columns, message):
    with pytest.raises(ValueError, match=message):
        norm_linear(half(2, columns), [Projection(half(8, 64))], swiglu=True)


@st.composite
def cases(draw, keys):
    formats = st.sampled_from(keys)
    projections = draw(st.lists(st.tuples(st.sampled_from([24, 64, 130]), formats), max_size=3))
    flags = {name: draw(st.booleans()) for name in ("added", "gemma", "biased")}
    tokens, hidden = draw(st.sampled_from([1, 2, 17, 65])), draw(st.sampled_from([72, 256, 768]))
    return LinearCase("", tokens, hidden, projections, normed=not projections or draw(st.booleans()), **flags)


@pytest.mark.parametrize(
    "keys",
    [["float", "int8", "fp8", "fp8_block", "fp8_block 32 64"], [*FOUR_BITS, "float", "fp8_block", "int8_group_w8a16"]],
    ids=["8 bits and more", "with 4 bits"],
)
def test_any_mix_of_formats_matches_the_oracle(off_ascend, keys):
    @settings(max_examples=12)
    @given(cases(keys))
    def check(case):
        case.verify(off_ascend.device, off_ascend.backend)

    check()


@pytest.mark.parametrize("format", [*FOUR_BITS, "int4 32 1", "fp8", "fp8_block", "fp8_block 32 64", "float"])
@pytest.mark.parametrize(("tokens", "rows", "stages"), [(2, 16, 2), (3, 32, 1), (7, 16, 9)])
def test_strips_of_any_shape_match_the_oracle(off_ascend, monkeypatch, format, tokens, rows, stages):
    """Rows of 800 end within a step, a group and a block, and the last strip of each matrix is short."""
    asked = mock.Mock(return_value=StripTiles(rows, 2, stages))
    monkeypatch.setattr(LinearShape, "strip_tiles", asked)
    forget_plans()
    LinearCase("", tokens, 800, [(40, format), (6, "float")], biased=True).verify(off_ascend.device, off_ascend.backend)
    forget_plans()
    assert asked.called == (off_ascend.backend != "torch")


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


@pytest.mark.parametrize("format", FOUR_BITS)
def test_packed_parts_may_have_any_strides(off_ascend, format):
    given = LinearCase("", 2, 512, [(40, format)], biased=True).arguments(off_ascend.device, off_ascend.backend)
    (projection,), want = given["projections"], norm_linear(**given)
    odd = Projection._of(projection._format, [*map(spaced, projection._parts)], 512, spaced(projection.bias))
    assert_same(norm_linear(**given | {"projections": [odd]}), want)


def test_packed_weights_that_differ_only_in_their_inputs_share_no_plan(off_ascend):
    """Rows of 40 and of 48 inputs both take eight words and three scales."""
    fits, longer = (LinearCase("", 2, hidden, [(8, "nvfp4")]).arguments(off_ascend.device) for hidden in (40, 48))
    norm_linear(fits["x"], fits["projections"], backend=off_ascend.backend)
    with pytest.raises(ValueError, match=r"projections\[0\] has 48 inputs; expected 40"):
        norm_linear(fits["x"], longer["projections"], backend=off_ascend.backend)


@pytest.mark.parametrize("dynamic", [False, True])
def test_packed_and_plain_projections_run_together_under_torch_compile(off_ascend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(norm_linear, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens, hidden in ((3, 72), (5, 200)):
        case = LinearCase("", tokens, hidden, [(24, "int4 32 1"), (8, "float"), (16, "nvfp4"), (8, "mxfp4")])
        given = replace(case, biased=True).arguments(off_ascend.device, off_ascend.backend)
        assert_same(compiled(**given), norm_linear(**given))


@pytest.mark.interpreter
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_program_prefetches_each_line_of_its_rows_and_nothing_else(format, monkeypatch):
    from early_accesses import declarations_enforced

    from tilestep.linear.gpu import kernel_project

    given, asked = LinearCase("", 9, 3072, [(16, format), (8, "float")]).timed_arguments(CPU, "triton"), set()
    monkeypatch.setattr(
        kernel_project, "prefetch", lambda ptrs, mask: asked.update(ptrs.handle.data[:, mask.handle.data[0]].flat)
    )
    with declarations_enforced():
        norm_linear(**given)
    weights = [projection.weight for projection in given["projections"]]
    assert asked == {each.data_ptr() + offset for each in weights for offset in range(0, each.nbytes, 128)}


@pytest.mark.parametrize("format", ["float", "int8", "fp8", "fp8_block", "int4", "mxfp4", "nvfp4"])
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
    """The last two cases add their splits' sums within clusters."""
    split = [dense_27b(format, tokens)[-1] for format in ("fp8_block", "int4")]
    for case in (*around_delta_rule(2048, QWEN, "fp8_block", tokens), *split):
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
        ({"swiglu": True}, ValueError, "swiglu is set, and so is residual or norm_weight"),
        ({"swiglu": "yes"}, TypeError, "swiglu must be True or False"),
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
        (lambda: Projection.quantize(half(8, 128), "int3"), ValueError, "format is 'int3'; expected one of .*'int4'"),
        (lambda: Projection.quantize(half(8, 128), "int4", group_size=48), ValueError, "group_size is 48"),
        (lambda: Projection.quantize(half(8, 128), "int4", symmetric="no"), TypeError, "symmetric must be True"),
        (lambda: Projection.quantize(half(8, 128), block_shape=(1, 128)), ValueError, r"block_shape is \(1, 128\)"),
        (lambda: Projection.quantize(half(8, 128), "nvfp4", bias=half(9)), ValueError, r"bias has shape \[9\]"),
        (lambda: Projection.quantize(half(8, 0), "nvfp4"), ValueError, "number of inputs is 0"),
        (lambda: Projection.quantize(half(8, 128) + 2**30, "int4"), ValueError, "weight has a scale of"),
    ],
)
def test_a_wrong_projection_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("format", "bound"),
    [("float", 0), ("int8", 0.01), ("fp8", 0.04), ("fp8_block", 0.04), ("int4", 0.12), ("mxfp4", 0.12), ("nvfp4", 0.1)],
)
def test_quantising_keeps_the_weight(format, bound):
    weight = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    projection = Projection.quantize(weight, format)
    assert projection.format == format and (projection.dequantize() - weight).norm() <= bound * weight.norm()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"group_size": 32, "symmetric": False, "block_shape": (32, 64)}], ids=len)
def test_a_projection_is_quantised_as_an_expert_is(format, options):
    weight = torch.randn(40, 203, generator=torch.Generator().manual_seed(0)).bfloat16()
    experts = ExpertWeights.quantize(weight[None], weight.t()[None], format, gated=False, **options)
    projection = Projection.quantize(weight, format, **options)
    assert projection._format == experts._format and (projection.out_features, projection.in_features) == (40, 203)
    assert_same(projection.dequantize(), experts.dequantize()[0][0])


@pytest.mark.parametrize(("format", "nbytes"), [("int8", 8 * (72 + 4)), ("int4", 8 * (48 + 3)), ("nvfp4", 8 * 57)])
def test_a_projection_is_moved_and_copied_with_all_its_parts(format, nbytes):
    weight = torch.randn(8, 72, generator=torch.Generator().manual_seed(0)).bfloat16()
    projection = Projection.quantize(weight, format, symmetric=False, bias=half(8))
    moved = projection.to("meta")
    assert all(tensor.is_meta for tensor in (*moved._parts, moved.bias))
    assert moved.nbytes == projection.nbytes == nbytes + 16
    assert repr(moved) == f"Projection(outputs=8, inputs=72, format={format!r}, device=meta)"
    assert projection.to("cpu").weight is projection.weight
    assert_same(deepcopy(projection).dequantize(), projection.dequantize())


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_bias_is_added_before_the_sum_is_rounded(tokens):
    """257 is not a bf16."""
    weight, bias = torch.tensor([[256.0, 1]]).bfloat16(), torch.tensor([-256.0]).bfloat16()
    (y,), _ = norm_linear(torch.ones(tokens, 2).bfloat16(), [Projection(weight, bias=bias)])
    assert y.tolist() == [[1]] * tokens
