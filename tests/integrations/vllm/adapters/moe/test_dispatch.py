"""What `TILESTEP_FUSED_MC2` changes on one rank. `test_expert_parallel.py` has the exchange itself."""

from types import SimpleNamespace

import pytest
import torch
from adapters.moe_layers import BACKEND, build
from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

from tilestep import CommMethod, ExpertParallelMoE, ExpertWeights, RankTimeout
from tilestep._comm.ranks import Ranks
from tilestep.integrations.vllm import counts, obstacles
from tilestep.integrations.vllm.moe import dispatch
from tilestep.moe.parallel.windows import LATE


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("TILESTEP_FUSED_MC2", "2")
    for output in (AsyncOutput, AsyncPoolingOutput):
        monkeypatch.setattr(output, "get_output", lambda self: "results")


def test_without_data_parallelism_a_layer_exchanges_nothing(start, engine):
    start("moe", backend=BACKEND)
    assert build(engine, "bf16").routed_experts.quant_method._tilestep.dispatch is None
    assert counts()["moe_layers"]["served"] == 1 and "dispatch_layers" not in counts()


@pytest.mark.parametrize("output", [AsyncOutput, AsyncPoolingOutput])
def test_a_steps_results_are_withheld_if_an_exchange_failed(start, one_rank, monkeypatch, output):
    start("moe")
    weights = ExpertWeights.quantize(torch.randn(2, 48, 16), torch.randn(2, 16, 24))
    layer = ExpertParallelMoE(weights, num_experts=2, top_k=1, method=CommMethod.FUSED_MC2)
    monkeypatch.setattr(dispatch, "_in_use", {layer})
    Ranks.of(None).windows.clear()  # The failure lasts, so no later layer may share these.
    assert output.get_output(None) == "results"
    layer._windows.missing[0] = LATE  # As a replayed kernel leaves it.
    with pytest.raises(RankTimeout):
        output.get_output(None)


@pytest.mark.parametrize(("experts", "placement"), [(7, "linear"), (8, "round_robin")])
def test_experts_that_are_dealt_out_otherwise_keep_vllms_all_to_all(engine, experts, placement):
    config = SimpleNamespace(num_experts=experts, moe_parallel_config=SimpleNamespace(ep_size=2))
    layer = SimpleNamespace(moe_config=config, expert_map_manager=SimpleNamespace(placement_strategy=placement))
    assert "equal runs of consecutive experts" in obstacles.for_exchange(layer, engine)
