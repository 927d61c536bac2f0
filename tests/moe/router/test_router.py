"""The router: faults that such kernels have had, with worked answers, and random rules against the oracle."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import NAN, assert_same, spaced
from hypothesis import given
from hypothesis import strategies as st

from tilestep import Router, route
from tilestep._core.checks import FLOATS
from tilestep.harness.cases import poisoned_allocations
from tilestep.harness.families.block.cases import RouteCase, Routing

INF = math.inf


def chosen(where, logits, top_k, dtype=torch.float32, active=None, **rule):
    """Each row of `logits` is a token's. The weight is the identity, so they reach the router unchanged."""
    x = where.floats(logits).to(dtype)
    rule = {name: where.floats(value) if isinstance(value, list) else value for name, value in rule.items()}
    router = Router(torch.eye(x.shape[1], dtype=dtype, device=where.device), top_k, **rule)
    with poisoned_allocations():
        ids, weights = route(x, router, active_mask=active and where.flags(active), backend=where.backend)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    return ids.tolist(), weights.cpu()


def test_a_dropped_group_loses_even_to_negative_choices(where):
    rule = {"scoring": "sigmoid", "correction_bias": [-2] * 8, "num_groups": 4, "topk_groups": 1}
    assert chosen(where, [[0, 0, 0, 0, 1, 2, 0, 0]], 2, **rule)[0] == [[5, 4]]


def test_a_choice_of_minus_infinity_still_comes_before_a_dropped_group(where):
    rule = {"scoring": "sigmoid", "correction_bias": [-INF, -INF, -INF, -INF, 0, -INF], "num_groups": 2}
    assert chosen(where, [[0] * 6], 3, **rule)[0] == [[0, 1, 2]]


def test_a_group_scores_its_two_best_only_with_a_correction_bias(where):
    logits, rule = [[3, -9, -9, 2, 2, -9]], {"scoring": "sigmoid", "num_groups": 2}
    assert chosen(where, logits, 1, **rule)[0] == [[0]]
    assert chosen(where, logits, 1, correction_bias=[0] * 6, **rule)[0] == [[3]]


def test_selection_is_in_fp32_and_the_correction_is_not_in_the_weights(where):
    """In bf16, 8.00 and 8.01 are one number."""
    rule = {"scoring": "sigmoid", "correction_bias": [8.00, 8.01], "renormalize": False}
    ids, weights = chosen(where, [[0, 0]], 1, torch.bfloat16, **rule)
    assert ids == [[1]] and weights.tolist() == [[0.5]]


def test_logits_are_not_rounded_to_the_dtype_of_x(where):
    weight = where.floats([[1, 0], [1, 2**-12]]).bfloat16()
    assert route(torch.ones_like(weight), Router(weight, 1), backend=where.backend)[0].tolist() == [[1], [1]]


@pytest.mark.parametrize(("experts", "groups"), [(60, 1), (60, 3), (384, 1), (384, 3), (160, 8)])
def test_padded_lanes_are_never_chosen(where, experts, groups):
    """Every real choice is below what a lane of zeros would get."""
    logits = [[-5 - (experts - 1 - expert) / 100 for expert in range(experts)]]
    rule = {"scoring": "sigmoid", "correction_bias": [-1] * experts, "num_groups": groups}
    assert chosen(where, logits, 4, **rule)[0] == [[experts - 1 - slot for slot in range(4)]]
    _, weights = chosen(where, [[-5] * experts], 4, renormalize=False, num_groups=groups)
    torch.testing.assert_close(weights, torch.full((1, 4), 1 / experts))


@pytest.mark.parametrize(("renormalize", "want"), [(True, [2.5 * 2 / 3, 2.5 / 3]), (False, [1.25, 0.625])])
def test_the_scale_is_applied_once_and_last(where, renormalize, want):
    _, weights = chosen(where, [[math.log(share) for share in (1, 4, 2, 1)]], 2, renormalize=renormalize, scale=2.5)
    torch.testing.assert_close(weights, torch.tensor([want]))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_tie_goes_to_the_lower_id_in_whichever_group(where, scoring):
    assert chosen(where, [[0] * 70, [0, 1] * 35], 3, scoring=scoring)[0] == [[0, 1, 2], [1, 3, 5]]
    logits = [[0, 0, 1, 0, 1, 2], [1] * 6]
    assert chosen(where, logits, 3, scoring=scoring, num_groups=3, topk_groups=2)[0] == [[5, 2, 4], [0, 1, 2]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_an_inactive_token_gets_no_experts_and_one_with_a_nan_gets_nan_weights(where, scoring):
    logits = [[1, 2, 0], [1, NAN, 0], [1, 2, 0], [NAN] * 3]
    ids, weights = chosen(where, logits, 2, active=[True, True, False, False], scoring=scoring)
    assert ids == [[1, 0], [0, 1], [-1, -1], [-1, -1]]
    assert weights[0].isfinite().all() and weights[1].isnan().all() and not weights[2:].any()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("name", ["bias", "correction_bias"])
@pytest.mark.parametrize("nan", [NAN, -NAN], ids=["nan", "-nan"])
def test_a_nan_shows_even_in_an_expert_that_would_not_be_chosen(where, scoring, name, nan):
    rule = {name: [0] * 8 + [nan], "scoring": scoring, "renormalize": False, "num_groups": 3, "topk_groups": 2}
    ids, weights = chosen(where, [[5, 6, 7, 4, 3, 2, -9, -9, -9]], 4, **rule)
    assert ids == [[0, 1, 2, 3]] and weights.isnan().all()


def test_extreme_logits_give_finite_weights(where):
    ids, weights = chosen(where, [[-1e30, 1e30, 0], [-300, -400, -500]], 2)
    assert ids == [[1, 0], [0, 1]]
    torch.testing.assert_close(weights, torch.tensor([[1.0, 0], [1, 0]]))
    assert chosen(where, [[-300, -400, -500]], 2, scoring="sigmoid")[1].tolist() == [[0, 0]]
    assert chosen(where, [[5, 2, 1]], 2, bias=[-INF, 0, 0])[0] == [[1, 2]]


@st.composite
def cases(draw):
    groups, size = draw(st.sampled_from([1, 1, 2, 3, 8])), draw(st.integers(2, 21))
    kept, (dtype, weight_dtype) = draw(st.integers(1, groups)), draw(st.tuples(*[st.sampled_from(FLOATS)] * 2))
    scoring, flags = draw(st.sampled_from(["softmax", "sigmoid"])), draw(st.tuples(*[st.booleans()] * 3))
    routing = Routing(scoring, *flags, (groups, kept), draw(st.sampled_from([1, 2.5])), weight_dtype)
    sizes = (
        draw(st.integers(0, 19)),
        draw(st.integers(8, 300)),
        groups * size,
        draw(st.integers(1, min(kept * size, 9))),
    )
    return RouteCase("", *sizes, routing, dtype, draw(st.booleans()))


def test_any_rule_matches_the_oracle(where):
    @given(cases())
    def check(case):
        case.verify(where.device, where.backend)

    check()


def test_any_strides_give_the_same_routes(where):
    case = RouteCase("", 5, 48, 12, 3, Routing("sigmoid", True, True, True, (3, 2)), ragged=True)
    given = case.arguments(where.device, where.backend)
    plain, rule = given["router"], {"scoring": "sigmoid", "num_groups": 3, "topk_groups": 2}
    biases = {"bias": spaced(plain.bias), "correction_bias": spaced(plain.correction_bias)}
    for weight in (spaced(plain.weight), plain.weight.t().contiguous().t(), where.far_apart(plain.weight, 0, 2**28)):
        odd = {"x": spaced(given["x"]), "active_mask": spaced(given["active_mask"])}
        result = case.run({**given, **odd, "router": Router(weight, 3, **biases, **rule)})
        case.compare(given, result, case.expected(given))


def test_a_router_follows_its_tensors_and_survives_copying(where):
    weight = torch.nn.Parameter(torch.eye(3, device=where.device))
    router, x = Router(weight, np.int64(1), scale=np.float32(2)), where.floats([[0, 1, 0]])
    copies = copy.deepcopy(router), pickle.loads(pickle.dumps(router))
    weight.data.copy_(weight.roll(1, 0))
    ids, weights = route(x, router.to(where.device), backend=where.backend)
    assert ids.tolist() == [[2]] and not weights.requires_grad
    for other in copies:
        assert_same(route(x, other, backend=where.backend), (ids - 1, weights))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": [[1.0]]}, TypeError, "weight must be a tensor"),
        ({"weight": torch.zeros(8, 4, dtype=torch.int8)}, TypeError, "weight has dtype int8"),
        ({"weight": torch.zeros(8)}, ValueError, r"weight has shape \[8\]"),
        ({"weight": torch.zeros(1025, 4)}, ValueError, "number of experts is 1025; expected 1 to 1024"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_k": 9}, ValueError, "top_k is 9; expected at most the 8 experts$"),
        ({"top_k": 3, "num_groups": 4}, ValueError, "at most the 2 experts in 1 of 4 groups"),
        ({"num_groups": 3}, ValueError, "a divisor of the 8 experts"),
        ({"num_groups": 2, "topk_groups": 3}, ValueError, "topk_groups is 3; expected 1 to 2"),
        ({"num_groups": 8, "topk_groups": 2, "correction_bias": torch.zeros(8)}, ValueError, "two or more experts"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'; expected 'softmax' or 'sigmoid'"),
        ({"renormalize": "no"}, TypeError, "renormalize must be True or False"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"scale": NAN}, ValueError, "scale is nan"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]; expected \[8\]"),
        ({"correction_bias": torch.zeros(8, device="meta")}, ValueError, "correction_bias is on meta"),
    ],
)
def test_a_wrong_router_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        Router(**{"weight": torch.zeros(8, 4), "top_k": 2, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"router": torch.zeros(8, 4)}, TypeError, "router must be a Router, got Tensor"),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(())}, ValueError, r"x has shape \[\]"),
        ({"x": torch.zeros(1, 3, 4)}, ValueError, r"x has shape \[1, 3, 4\]"),
        ({"x": torch.zeros(3, 5)}, ValueError, "router has hidden size 4; expected 5"),
        ({"x": torch.zeros(3, 4, device="meta")}, ValueError, "router is on cpu; expected meta"),
        ({"active_mask": torch.ones(2, dtype=torch.bool)}, ValueError, "active_mask has shape"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_a_wrong_call_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        route(**{"x": torch.zeros(3, 4), "router": Router(torch.zeros(8, 4), 2), **changes})
