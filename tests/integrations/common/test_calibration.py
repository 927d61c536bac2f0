"""Races, the verdicts that the policy draws from their timings, and the cache that keeps those."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tilestep._runtime import timing
from tilestep.harness.explain.cards import CARDS
from tilestep.integrations.common.contest import Pair, Size
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.race import race
from tilestep.integrations.common.timings import Lap, Timings, least_favourable
from tilestep.integrations.common.timings_cache import TimingsCache

POLICY = Policy(engine="Toy", card=CARDS["B200"])
KEY = {"card": "B200", "layer": "the experts", "toy": "1.0"}


def timings(ratios, prefills=(), is_divisible=True):
    """Each argument has our time over the engine's, by tokens."""
    laps = [Lap(tokens, False, ratio, 1) for tokens, ratio in ratios.items()]
    return Timings((*laps, *(Lap(tokens, True, ratio, 1) for tokens, ratio in dict(prefills).items())), is_divisible)


@pytest.mark.parametrize("name", CARDS)
def test_only_a_card_that_we_have_not_measured_is_calibrated_unasked(name):
    policy = replace(POLICY, card=CARDS[name])
    assert policy.wants_races == (name not in ("H20", "H100", "H200", "GH200", "CPU"))
    assert not replace(policy, force=True).wants_races and not replace(policy, calibrate=False).wants_races
    assert replace(policy, force=True, calibrate=True).wants_races


def test_a_step_takes_the_verdict_of_the_smallest_raced_size_that_holds_it():
    raced = timings({1: 0.5, 4: 1.1, 16: 0.9}, prefills={64: 2, 512: 0.9})
    assert POLICY.layer_loss(raced) is None
    assert [tokens for tokens in range(1, 40) if POLICY.step_loss(raced, tokens, False)] == [2, 3, 4]
    assert [tokens for tokens in (1, 64, 65, 9000) if POLICY.step_loss(raced, tokens, True)] == [1, 64]


def test_a_layer_that_wins_at_no_size_is_left_whole():
    assert "takes 1.01 to 3.00 times as long as Toy's" in POLICY.layer_loss(timings({1: 1.01, 4: 3}))


def test_a_layer_that_cannot_be_shared_goes_whole_to_the_side_that_is_faster_on_the_mean():
    won, lost = (timings({1: 0.5, 4: ratio}, is_divisible=False) for ratio in (1.9, 2.1))
    assert POLICY.layer_loss(won) is None and POLICY.step_loss(won, 4, False) is None
    assert POLICY.layer_loss(lost) is not None


def test_ranks_agree_on_the_least_favourable_lap_of_each_size():
    ranks = [timings({1: 0.5, 4: 1.2}), timings({1: 0.7, 4: 0.9}, is_divisible=False)]
    assert least_favourable(ranks) == least_favourable(ranks[::-1]) == timings({1: 0.7, 4: 1.2}, is_divisible=False)


def test_a_race_times_each_side_over_several_layers_and_inputs(monkeypatch):
    now, drawn = [0.0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def layer(name):
        def pair(size, seed):
            drawn.append((name, seed))
            return Pair(*(lambda cost=cost: now.append(now.pop() + cost) for cost in (2e-3, 5e-3)))

        return SimpleNamespace(pair=pair)

    lap = race([layer("a"), layer("b")], Size(64), torch.device("cpu"))
    assert (lap.ours, lap.theirs) == pytest.approx((2000, 5000))
    assert drawn == [("a", 0), ("b", 1), ("a", 2), ("b", 3)]


@pytest.fixture
def cache(tmp_path):
    return TimingsCache(tmp_path / "new" / "folder", logging.getLogger("toy"))


def test_timings_come_back_only_under_their_own_key(cache, caplog):
    cache.write(KEY, raced := timings({1: 0.5}, prefills={64: 2}))
    assert cache.read(KEY) == raced and not caplog.records
    assert [cache.read({**KEY, name: "another"}) for name in KEY] == [None] * len(KEY)
    [file] = cache.folder.iterdir()
    assert json.loads(file.read_text())["format"] == "tilestep-calibration"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"theirs": 1', '"theirs": 0'),
        lambda text: text.replace('"ours": 0.5', '"ours": NaN'),
        lambda text: json.dumps(json.loads(text) | {"timings": {"laps": [], "is_divisible": True}}),
    ],
    ids=["empty", "cut short", "a list", "newer", "no time", "NaN", "no laps"],
)
def test_a_damaged_file_is_a_warning_and_is_written_again(cache, caplog, damage):
    cache.write(KEY, raced := timings({1: 0.5}))
    [file] = cache.folder.iterdir()
    file.write_text(damage(file.read_text()))
    assert cache.read(KEY) is None
    assert [str(file) in record.message for record in caplog.records] == [True]
    cache.write(KEY, raced)
    assert cache.read(KEY) == raced


def test_a_folder_that_cannot_be_written_is_a_warning(cache, caplog):
    cache.folder.parent.write_text("a file is in the way")
    cache.write(KEY, timings({1: 0.5}))
    assert cache.read(KEY) is None
    assert ["cannot keep its calibration" in record.message for record in caplog.records] == [True]
