"""The self-check and calibration on vLLM's own MoE layers. A race's times are dictated here."""

import copy
import functools
import logging
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters import moe_layers
from adapters.moe import test_moe_block as blocks
from adapters.moe_layers import ON_CPU, assert_close, batch, forward, load, score, written
from helpers import assert_same

from tilestep import fused_moe
from tilestep.integrations.common import comparison, experts
from tilestep.integrations.common.contest import Size
from tilestep.integrations.common.timings import Lap, Timings
from tilestep.integrations.vllm import calibration, counts, proving, sizes
from tilestep.integrations.vllm import loading as after_loading
from tilestep.integrations.vllm.moe.block_contest import BlockContest
from tilestep.integrations.vllm.moe.contest import ExpertsContest
from tilestep.integrations.vllm.moe.experts import VllmExperts
from tilestep.integrations.vllm.settings import read_settings
from tilestep.integrations.vllm.twins import has_same_weights, twin_of


def build(engine, kind):
    """On a GPU, vLLM's first choice for bf16 would compile for minutes, and reorders the weights."""
    return moe_layers.build(engine, kind, moe_backend="triton" if kind == "bf16" and not ON_CPU else "auto")


@pytest.fixture
def loading(start, engine, one_rank, monkeypatch):
    """What a worker loads its model under."""

    @contextmanager
    def loading():
        start("moe", backend=blocks.BACKEND)
        engine.scheduler_config.max_num_batched_tokens = 96
        monkeypatch.setattr(comparison, "_FEWEST_TOKENS", 4)
        with proving.loading(SimpleNamespace(vllm_config=engine, device=one_rank, rank=0), read_settings()) as prover:
            yield prover

    return loading


def beside_another_rank(monkeypatch, change):
    """That rank's finding for each kind of layer is `change` of this one's."""

    def gather(every, own, group):
        every[:] = own, {title: change(finding) for title, finding in own.items()}

    stock = proving._gather
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(proving, "_gather", lambda own, _: stock(own, SimpleNamespace(world_size=2, cpu_group=None)))


def plant_wrong_experts(monkeypatch):
    """As a wrong kernel would, it leaves our PyTorch code right. That is what the second of each two calls asks for."""
    calls = mock.Mock(side_effect=lambda **given: fused_moe(**given))
    monkeypatch.setattr(experts, "fused_moe", lambda **given: calls(**given) * (1 + calls.call_count % 2))


@pytest.mark.parametrize("kind", ["bf16", "fp8 by tensor", "compressed int4"])
def test_checked_experts_are_repacked_once_and_nothing_else_moves(loading, engine, caplog, warnings, kind):
    checkpoint, (x, logits, ids, factors) = written(kind), batch()
    with loading():
        layers, stream = [build(engine, kind), build(engine, kind)], torch.get_rng_state()
        for layer in layers:
            load(layer, checkpoint)
    assert_same(torch.get_rng_state(), stream)
    assert caplog.text.count("self-check passed for the experts") == 1 and warnings() == []
    assert {name: count["served"] for name, count in counts().items() if count["served"]} == {"moe_layers": 2}
    for layer in layers:
        assert_close(forward(engine, layer, x, logits), checkpoint.result(x, ids, factors), kind)


def test_wrong_experts_go_back_to_vllms_kernel(loading, engine, warnings, monkeypatch):
    monkeypatch.setattr(experts, "fused_moe", lambda **given: 2 * fused_moe(**given))
    checkpoint, (x, logits, ids, factors) = written("bf16"), batch()
    with loading():
        layers = [load(build(engine, "bf16"), checkpoint) for _ in range(2)]
    assert len(warnings()) == 1 and score("moe_layers") == (0, 2) and proving.handed_back
    for layer in layers:
        assert_close(forward(engine, layer, x, logits), checkpoint.result(x, ids, factors), "bf16")
    assert score("fused_moe") == (0, 0)


@pytest.mark.skipif(not ON_CPU, reason="on a GPU, vLLM has a kernel for them")
def test_wrong_experts_that_vllm_cannot_take_stop_the_start(loading, engine, monkeypatch):
    plant_wrong_experts(monkeypatch)
    with loading(), pytest.raises(RuntimeError, match=r"differ from its PyTorch code .* without the moe part"):
        load(build(engine, "fp8 by block"), written("fp8 by block"))


def test_the_self_check_can_be_switched_off(loading, engine, monkeypatch, caplog):
    monkeypatch.setenv("TILESTEP_VLLM_SELF_CHECK", "0")
    plant_wrong_experts(monkeypatch)
    with loading():
        load(build(engine, "bf16"), written("bf16"))
    assert score("moe_layers") == (1, 0) and "self-check" not in caplog.text


def test_a_rank_whose_own_check_passes_follows_one_whose_check_fails(loading, engine, monkeypatch, warnings):
    beside_another_rank(monkeypatch, lambda finding: "it failed on rank 1")
    with loading():
        load(build(engine, "bf16"), written("bf16"))
    assert counts()["moe_layers"]["reasons"] == {"it failed on rank 1": 1} and len(warnings()) == 1


@pytest.mark.parametrize("model", ["Qwen3-MoE", "DeepSeek-V2"])
def test_near_ties_in_routing_raise_no_alarm(loading, engine, caplog, model):
    with loading() as prover:
        runner = blocks.build(engine, **blocks.BLOCKS[model])
        # The experts' logits differ by little more than bf16 can tell apart.
        runner.gate.weight.data.normal_(std=0.002).add_(runner.gate.weight.new_empty(blocks.HIDDEN).normal_(std=0.06))
        assert BlockContest(runner).pair(Size(96, is_prefill=True), 0).ties().any()
        prover.settle(BlockContest, prover.entered[BlockContest])
    assert score("moe_blocks") == (1, 0) and max(record.levelno for record in caplog.records) == logging.INFO
    assert "self-check passed for the whole blocks" in caplog.text


@pytest.fixture
def races(monkeypatch, tmp_path):
    """Switches calibration on. We take half of vLLM's time for a step of up to 8 tokens, and 1.25 times for others."""
    monkeypatch.setenv("TILESTEP_VLLM_CALIBRATE", "1")
    monkeypatch.setenv("TILESTEP_VLLM_CACHE", str(tmp_path))
    race = mock.Mock(side_effect=lambda _, size, device: Lap(size.tokens, False, 4 if size.tokens <= 8 else 10, 8))
    monkeypatch.setattr(calibration, "race", race)
    return race


def test_a_measured_card_races_nothing(loading, engine, races, monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("TILESTEP_VLLM_CALIBRATE")
    with loading():
        load(build(engine, "bf16"), written("bf16"))
    assert not races.called and not list(tmp_path.iterdir()) and "calibrat" not in caplog.text


def test_experts_that_share_a_layout_take_only_the_sizes_that_they_win(loading, engine, races, monkeypatch):
    if ON_CPU:  # Its kernel packs the weights, so ours needs a copy that is left alone.
        monkeypatch.setattr(ExpertsContest, "is_divisible", lambda _: True)
        plain = functools.cache(
            lambda layer, stock=VllmExperts.weights: copy.deepcopy(stock(layer.quant_method._tilestep, layer))
        )
        monkeypatch.setattr(VllmExperts, "weights", lambda _, layer: plain(layer))
    checkpoint = written("bf16")
    with loading():
        layer = load(build(engine, "bf16"), checkpoint)
        after_loading.finish()
    for tokens, calls in {1: (1, 0), 8: (2, 0), 9: (2, 1), 16: (2, 2)}.items():
        x, logits, ids, factors = batch(tokens=tokens)
        assert_close(forward(engine, layer, x, logits), checkpoint.result(x, ids, factors), "bf16")
        assert score("fused_moe") == calls


def test_a_twin_whose_rows_vllm_has_reordered_shares_no_layout():
    layer = torch.nn.Linear(4, 4)
    twin = twin_of(layer, own_weights=True)
    assert has_same_weights(layer, twin)
    twin.weight.data.copy_(twin.weight.flip(0))
    assert not has_same_weights(layer, twin)


def test_a_block_takes_only_the_sizes_that_it_wins_and_a_second_start_races_nothing(loading, engine, races):
    for start in (1, 2):
        races.reset_mock()
        with loading() as prover:
            runner = blocks.build(engine, shared="qwen")
            prover.settle(BlockContest, prover.entered[BlockContest])
        assert races.called == (start == 1)
        for x in map(blocks.batch, (8, 9)):
            blocks.assert_close(blocks.forward(engine, runner, x), blocks.by_vllm(engine, runner, x))
        assert score("moe_block") == (start, start)


def test_every_rank_takes_and_keeps_the_least_favourable_times(loading, engine, races, monkeypatch):
    def slower(timings):
        return timings and Timings(tuple(replace(lap, ours=16) for lap in timings.laps), timings.is_divisible)

    with monkeypatch.context() as briefly, loading():
        beside_another_rank(briefly, slower)
        load(build(engine, "bf16"), written("bf16"))
    races.reset_mock()
    with loading():
        load(build(engine, "bf16"), written("bf16"))
    assert counts()["moe_layers"]["reasons"] == {"on this card, our code takes 2.00 to 2.00 times as long as vLLM's": 2}
    assert not races.called


def test_a_race_that_fails_is_a_warning_and_is_not_kept(loading, engine, races, warnings, tmp_path):
    races.side_effect = torch.OutOfMemoryError()
    with loading():
        load(build(engine, "bf16"), written("bf16"))
    assert score("moe_layers") == (1, 0) and not list(tmp_path.iterdir())
    assert ["could not race" in warning for warning in warnings()] == [True]


def test_the_sizes_are_those_of_vllms_graphs():
    graphs = SimpleNamespace(cudagraph_mode=True, cudagraph_capture_sizes=[3, 6, 12, 24, 36, 48, 96])
    scheduler = SimpleNamespace(max_num_batched_tokens=384, max_num_seqs=8)
    engine = SimpleNamespace(compilation_config=graphs, scheduler_config=scheduler)

    def raced(most_tokens=None, decode_tokens=None):
        return sizes.raced(engine, SimpleNamespace(most_tokens=most_tokens, decode_tokens=decode_tokens))

    captured = [Size(tokens, is_captured=True) for tokens in (3, 6, 12, 24, 48, 96)]
    assert sizes.checked(engine) == [Size(3), Size(12), Size(96, is_prefill=True)]
    assert raced() == [*captured, Size(128), Size(256), Size(384)]
    assert raced(most_tokens=64) == captured[:5]
    assert raced(decode_tokens=3) == [*captured[:4], Size(64, is_prefill=True), Size(384, is_prefill=True)]
