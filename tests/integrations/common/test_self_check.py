"""The self-check, on our conv beside a plain PyTorch one that plays the engine."""

import logging
from functools import partial

import pytest
import torch
from helpers import assert_same
from torch.nn import functional

from tilestep import Unsupported, causal_conv1d_update
from tilestep.integrations.common.self_check import SelfCheck, Trial, noise

WEIGHT = noise(16, 4, like=torch.empty(0))


def engines_conv(x, state):
    rows = torch.cat([state, x], 2)
    state.copy_(rows[..., -3:])
    return functional.conv1d(rows, WEIGHT[:, None], groups=16).mT


def our_conv(x, state):
    return causal_conv1d_update(x, state, WEIGHT, backend="torch").mT


@pytest.fixture
def state():
    return noise(2, 16, 3, like=WEIGHT)


@pytest.fixture
def require(state, caplog):
    caplog.set_level(logging.INFO)
    check = SelfCheck("Toy", logging.getLogger("toy"))

    def require(ours, theirs=engines_conv, kind="narrow"):
        def trials():
            for step, tokens in (("a decode step", 1), ("a prefill", 500)):
                x = noise(2, 16, tokens, like=WEIGHT)
                yield Trial(step=step, ours=partial(ours, x, state), theirs=partial(theirs, x, state), states=[state])

        check.require("the conv", kind, trials, tolerance=0.01)

    return require


def planted(value, conv=our_conv):
    """A conv that is right in a decode step, and in a prefill but for one value of one token."""

    def wrong(x, state):
        out = conv(x, state)
        out[1, 400:401, 5] += value
        return out

    return wrong


def forgetting_the_state(x, state):
    return our_conv(x, state.clone())


def failing_halfway(x, state):
    state.zero_()
    raise RuntimeError("out of resources")


def test_a_right_kernel_passes_and_moves_neither_the_state_nor_the_random_stream(require, state, caplog):
    before, stream = state.clone(), torch.get_rng_state()
    require(our_conv)
    assert_same([state, torch.get_rng_state()], [before, stream])
    [record] = caplog.records
    assert record.levelno == logging.INFO and "0.00% in a decode step, 0.00% in a prefill" in record.message


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (planted(1), engines_conv, r"by 0.00% in a decode step, \d+\.\d\d% in a prefill, where 1% is allowed"),
        (planted(torch.nan), engines_conv, "nan% in a prefill"),
        (planted(torch.nan), planted(torch.nan, engines_conv), "nan% in a prefill"),
        (planted(torch.inf), planted(torch.inf, engines_conv), "nan% in a prefill"),
        (forgetting_the_state, engines_conv, r"by \d\d+\.\d\d% in a decode step"),
        (lambda x, state: our_conv(x, state)[:1], engines_conv, r"ours is torch.float32 \[1, 1, 16\]"),
        (failing_halfway, engines_conv, "RuntimeError: out of resources"),
        (our_conv, failing_halfway, "RuntimeError: out of resources"),
        (lambda x, state: x * 0, lambda x, state: x * 0, "all zeros"),
    ],
    ids=["one value", "nan", "nan on both sides", "infinities", "state", "shape", "error", "their error", "zeros"],
)
def test_a_wrong_kernel_is_refused_with_a_warning_and_the_state_is_put_back(
    require, state, caplog, ours, theirs, words
):
    before = state.clone()
    with pytest.raises(Unsupported, match=words) as refusal:
        require(ours, theirs)
    assert_same(state, before)
    [record] = caplog.records
    assert (record.levelno, record.message) == (logging.WARNING, f"tilestep leaves the conv to Toy: {refusal.value}")


def test_each_kind_of_layer_is_run_once(require, caplog):
    require(our_conv, kind="narrow")
    require(failing_halfway, kind="narrow")
    for ours in (planted(1), our_conv):
        with pytest.raises(Unsupported, match="the self-check failed"):
            require(ours, kind="wide")
    assert len(caplog.records) == 2


def test_with_no_tolerance_large_integers_must_be_equal():
    slots = torch.arange(1000) + 2**60
    trial = Trial(step="a prefill", ours=lambda: slots + (slots == 2**60), theirs=lambda: slots)
    with pytest.raises(Unsupported, match=r"0\.10% in a prefill"):
        SelfCheck("Toy", logging.getLogger("toy")).require("slots", None, lambda: [trial], tolerance=0)
