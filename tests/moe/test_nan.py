"""A NaN in a token or in the router never turns into a finite result, and reaches no other token."""

from dataclasses import replace
from functools import partial

import pytest
from helpers import NAN, assert_same

import tilestep
from tilestep.formats import FORMATS
from tilestep.harness.families.block.cases import BlockCase, Routing
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.moe.activations import ACTIVATIONS

# There is no shared expert, whose own NaN would hide a routed one that was lost.
BLOCK, EXPERTS = BlockCase("", 3, 32, 8, 4, 2), MoeCase("", 3, 32, 8, 4, 2)
WHOLE_GROUPS = {"hidden": 128, "intermediate": 128}
REGIMES = {
    **{name: {"format": name, **(WHOLE_GROUPS if format.packed else {})} for name, format in FORMATS.items()},
    "one float token": {"format": "float", "tokens": 1},
    "tiled fp8": {"format": "fp8", "tokens": 5},
    "fp8 blocks, over 16 tokens": {"format": "fp8_block", "tokens": 17, "hidden": 160},
    "a prefill in fp8 blocks": {"format": "fp8_block", "tokens": 130, "hidden": 256, "intermediate": 128, "experts": 2},
}


def arguments_of(case, where):
    if where.backend == "ascend" and not case.runs_on_ascend:
        pytest.skip("Ascend does not serve it")
    return case.arguments(where.device, where.backend)


def assert_nan_stays_in_its_token(case, where, name="x"):
    given, token = arguments_of(case, where), case.tokens // 2
    want = case.run(given)
    assert want.isfinite().all()
    given[name][token, 1] = want[token] = NAN
    assert_same(case.run(given), want)


@pytest.mark.parametrize("case", [BLOCK, EXPERTS], ids=["moe_block", "fused_moe"])
@pytest.mark.parametrize("regime", REGIMES)
def test_a_token_with_a_nan_gives_nan(where, case, regime):
    assert_nan_stays_in_its_token(replace(case, **REGIMES[regime]), where)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_route_whose_weight_is_nan_gives_nan(where, format):
    assert_nan_stays_in_its_token(replace(EXPERTS, format=format), where, "topk_weights")


@pytest.mark.parametrize(
    ("activation", "gated"), [*((name, True) for name in ACTIVATIONS), ("relu2", False), ("gelu", False)]
)
def test_no_activation_or_limit_drops_a_nan(where, activation, gated):
    layer = {"format": "float", "gated": gated, "swiglu_limit": 2 if gated else None}
    assert_nan_stays_in_its_token(replace(EXPERTS, activation=activation, **layer), where)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("format", "tokens"), [("fp8_block", 1), ("int8", 3), ("int8", 17)])
def test_a_nan_in_the_routers_weight_gives_nan_for_every_token(where, scoring, format, tokens):
    case = replace(BLOCK, format=format, tokens=tokens, shared=8, routing=Routing(scoring))
    given = arguments_of(case, where)
    given["router"].weight[3, 5] = NAN
    assert case.run(given).isnan().all()


@pytest.mark.parametrize(("format", "tokens"), [("fp8_block", 3), ("int8", 3), ("int8", 17)])
@pytest.mark.parametrize("mask", ["active_mask", "padding_mask"])
def test_padding_that_holds_nan_takes_no_routed_expert(where, format, tokens, mask):
    given = arguments_of(replace(BLOCK, format=format, tokens=tokens), where)
    x, counts = given["x"], where.ints([9] * BLOCK.experts).long()
    padding = where.flags([token % 2 for token in range(tokens)])
    block = partial(tilestep.moe_block, x, given["router"], given["weights"], counts=counts, backend=where.backend)
    want = block()
    x[padding], want[padding] = NAN, 0
    assert_same(block(**{mask: padding if mask == "padding_mask" else ~padding}), want)
    assert counts.sum() == BLOCK.top_k * (~padding).sum()
