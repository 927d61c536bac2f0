"""The self-check of a contest: it objects to wrong experts, and to none of the ways in which right ones differ."""

import logging

import pytest
import torch

from tilestep import ExpertWeights, Unsupported, fused_moe
from tilestep.integrations.common.comparison import objection
from tilestep.integrations.common.contest import PLAIN_TOLERANCE, QUANTISED_TOLERANCE, Contest, Pair, Size
from tilestep.integrations.common.self_check import noise

SIZES = [Size(1), Size(16), Size(256, is_prefill=True)]
EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 8, 256, 128, 4


def floats(gain=1.0, outliers=1.0):
    random = torch.Generator().manual_seed(0)
    w13 = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN, generator=random) * gain / HIDDEN**0.5
    w2 = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE, generator=random) * gain / INTERMEDIATE**0.5
    for channels in (w13[:, :, 7], w13[:, 3], w13[:, INTERMEDIATE + 3], w2[:, 11]):
        channels *= outliers
    return w13.bfloat16(), w2.bfloat16()


class Experts(Contest):
    """Our experts, beside an engine that quantises no activation. `spoil` and `spoil_theirs` change a side's result."""

    name, kind = "the experts", "toy"

    def __init__(self, format="float", spoil=torch.clone, spoil_theirs=torch.clone, ties=None, **sizes):
        self.spoil, self.spoil_theirs, self.ties = spoil, spoil_theirs, ties
        self.exact = self.weights = ExpertWeights(*floats(**sizes))
        if format != "float":
            self.weights, self.tolerance = ExpertWeights.quantize(*floats(**sizes), format), QUANTISED_TOLERANCE
            self.exact = ExpertWeights(*(each.bfloat16() for each in self.weights.dequantize()))

    def pair(self, size, seed):
        x = noise(size.tokens, HIDDEN, like=torch.empty(0, dtype=torch.bfloat16), seed=seed)
        best, ids = noise(size.tokens, EXPERTS, like=torch.empty(0), seed=seed).topk(TOP_K)

        def side(weights, spoil):
            return lambda: [spoil(fused_moe(x, weights, ids, best.softmax(1), backend="torch"))]

        ties = self.ties and (lambda: self.ties(size.tokens))
        return Pair(side(self.weights, self.spoil), side(self.exact, self.spoil_theirs), ties=ties)

    def hand_back(self, reason):
        raise AssertionError("the check only gives its verdict")


@pytest.fixture
def check(caplog):
    caplog.set_level(logging.INFO)
    return lambda contest: objection(contest, SIZES, "Toy", logging.getLogger("toy"))


def every(step):
    return lambda tokens: torch.arange(tokens) % step == step - 1


def times(factor, step=1):
    return lambda out: torch.where(every(step)(len(out))[:, None], out * factor, out)


def raising(error):
    def spoil(out):
        raise error

    return spoil


@pytest.mark.parametrize("format", ["float", "int8", "fp8", "fp8_block", "int4"])
@pytest.mark.parametrize("sizes", [{}, {"outliers": 30}, {"gain": 0.01}, {"gain": 0}], ids=str)
def test_right_experts_pass_with_outliers_and_with_results_that_underflow(check, caplog, format, sizes):
    assert check(Experts(format, **sizes)) is None
    [record] = caplog.records
    assert record.levelno == logging.INFO and "self-check passed for the experts (toy)" in record.message


@pytest.mark.parametrize(
    ("contest", "words"),
    [
        (Experts(spoil=times(1 + 2 * PLAIN_TOLERANCE)), "where 3% and 12% are allowed"),
        (Experts("fp8_block", times(1.25)), "where 10% and 40% are allowed"),
        (Experts(spoil=times(0, 200)), "0.00% and 0.00% in a decode step of 16, 0.00% and "),
        (Experts(spoil=times(torch.nan, 200)), "inf% in a prefill of 256"),
        (Experts(spoil=lambda out: out + 1, gain=0), "differ from Toy"),
        (Experts(spoil=times(2), ties=every(1)), "differ from Toy"),
        (Experts(spoil=raising(RuntimeError("no PTX"))), "raised RuntimeError('no PTX') in a decode step of 1"),
    ],
    ids=["a scale", "a scale in FP8", "a lost token", "a NaN", "not zeros", "too many ties", "an error"],
)
def test_wrong_experts_are_refused_with_the_figures(check, contest, words):
    refusal = check(contest)
    assert refusal.startswith("the self-check failed") and words in refusal


def test_a_token_whose_route_is_a_near_tie_may_differ(check):
    assert check(Experts(spoil=times(2, 8), ties=every(8))) is None
    assert check(Experts(spoil=times(2, 8), ties=every(16))) is not None


@pytest.mark.parametrize(
    "contest",
    [
        Experts(spoil_theirs=raising(ImportError("no library"))),
        Experts(spoil_theirs=times(torch.nan)),
        Experts(spoil=raising(Unsupported("not this call"))),
        Experts(spoil=raising(torch.OutOfMemoryError())),
    ],
    ids=["their error", "their NaNs", "a refusal", "no memory"],
)
def test_a_check_that_cannot_be_made_warns_and_objects_to_nothing(check, caplog, contest):
    assert check(contest) is None
    assert [("could not compare" in record.message, record.levelname) for record in caplog.records] == [
        (True, "WARNING")
    ] * len(SIZES)
