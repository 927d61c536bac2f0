"""What `serve-bench --engine sglang` gives its servers, and what it refuses before it starts one."""

import importlib.util
import shlex

import pytest
from shell import tilestep

from tilestep.harness.serving.flags import Speculation
from tilestep.harness.serving.sglang.flags import shared_flags, stock_variants

DRAFTS = """--speculative-algorithm NEXTN --speculative-num-steps 3
    --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"""


def test_drafts_are_one_chain_whose_acceptance_is_dictated_only_for_random_weights():
    three = Speculation(3, None, None)
    assert shared_flags(["--tp", "2"], three, False) == ["--tp", "2", *DRAFTS.split()]
    *flags, dictated = shared_flags([], three, True)
    assert flags == DRAFTS.split() and float(dictated.removeprefix("SGLANG_SIMULATE_ACC_LEN=")) == 3


def test_stock_also_tries_the_replay_that_suits_unless_both_sides_have_it():
    assert stock_variants([], True) == [["--enable-linear-replayssm", "--disable-radix-cache"]]
    assert stock_variants(DRAFTS.split(), True) == [["--enable-linear-replayssm-spec"]]
    assert stock_variants(["--enable-linear-replayssm"], True) == stock_variants([], False) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--together", "--together does not go with SGLang"),
        ("--drafts 3 --draft-head fp8", "shares the model's own head"),
        ("--drafts 3 -- --speculative-algorithm EAGLE3", "give one of them"),
        ("-- --port 1", "--port"),
        ("-- --admin-api-key=k", "--admin-api-key"),
        ("short", "no option of `sglang serve`"),
        pytest.param(
            "",
            "pip install sglang==",
            marks=pytest.mark.skipif(importlib.util.find_spec("sglang") is not None, reason="SGLang is installed"),
        ),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    status, printed = tilestep("serve-bench", "qwen3.5-35b", "--engine", "sglang", *shlex.split(options))
    assert status == 2 and message in printed
