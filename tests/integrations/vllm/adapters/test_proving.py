"""The self-check on vLLM's own MoE layers: near ties, weights that are left as they were, and what vLLM cannot run."""

import logging
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters.moe import test_moe_block as blocks
from adapters.moe_layers import ON_CPU, assert_close, batch, build, forward, load, score, written
from helpers import assert_same

from tilestep import fused_moe
from tilestep.integrations.common import comparison, experts
from tilestep.integrations.common.contest import Size
from tilestep.integrations.vllm import counts, proving
from tilestep.integrations.vllm.moe.block_contest import BlockContest
from tilestep.integrations.vllm.settings import read_settings


@pytest.fixture
def loading(start, engine, one_rank, monkeypatch):
    """What a worker loads its model under."""

    @contextmanager
    def loading():
        start("moe", backend=blocks.BACKEND)
        engine.scheduler_config.max_num_batched_tokens = 96
        monkeypatch.setattr(comparison, "_FEWEST_TOKENS", 4)
        with proving.loading(SimpleNamespace(vllm_config=engine, device=one_rank), read_settings()) as prover:
            yield prover

    return loading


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
    monkeypatch.setattr(proving, "_gather", lambda own, group: [own, dict.fromkeys(own, "it failed on rank 1")])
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
