"""vLLM's own MoE layers on two data-parallel ranks, with expert parallelism and `TILESTEP_FUSED_MC2=2`.

The ranks are processes on loopback. They take a card each, or share the only one, or run on the CPU.
"""

import os
from unittest import mock

import pytest
from adapters.moe import rank_jobs as jobs
from adapters.moe.rank_engine import LOGICAL, REDUNDANT
from adapters.moe.rank_jobs import DRAFT, FP8
from adapters.moe_layers import DEVICE, ON_CPU
from adapters.published import CHECKPOINTS
from helpers import ROOT

from tilestep.harness.measure.processes import JobFailed, Team

pytestmark = pytest.mark.timeout(900)

FIRST_PLACEMENT = [*range(LOGICAL), *range(REDUNDANT)]
WITHOUT_EPLB = ("moe_wna16 gptq", "moe_wna16 gptq with zeros", "moe_wna16 awq", "mxfp4")
_idle_teams = []


@pytest.fixture(scope="module", autouse=True)
def end_team():
    yield
    while _idle_teams:
        _idle_teams.pop().__exit__()


def take_team():
    if _idle_teams:
        return _idle_teams.pop()
    path = os.pathsep.join(
        filter(None, (str(ROOT / "tests/integrations/vllm/engine" / "avx2_only"), os.environ.get("PYTHONPATH")))
    )
    with mock.patch.dict(os.environ, {"PYTHONPATH": path} if ON_CPU else {}):
        return Team(2, DEVICE.type, timeout=200)


def run(job, *arguments):
    """What both ranks return. The team is kept for the next test, unless this one fails."""
    team = take_team()
    first, second = team.run(jobs.traced, job, *arguments)
    _idle_teams.append(team)
    assert first == second
    return first


def assert_moved(*placements):
    """Each placement holds every expert, and gives a rank one that it did not have before."""
    for old, new in zip((FIRST_PLACEMENT, *placements), placements, strict=False):
        half = len(new) // 2
        assert set(new) == set(range(LOGICAL))
        assert set(new[:half]) - set(old[:half]) or set(new[half:]) - set(old[half:])


@pytest.mark.parametrize("sizes", [(8, 5), (7, 0), (0, 8), (0, 0)], ids=str)
def test_fp8_is_fused_and_a_bf16_draft_layer_is_not(sizes):
    assert run(jobs.methods, sizes) == ["fused_mc2", "mc2"]


@pytest.mark.parametrize("sizes", [(257, 5), (0, 257)], ids=str)
def test_a_prefill_on_one_rank_takes_both_to_alltoall(sizes):
    assert run(jobs.methods, sizes) == ["alltoall", "alltoall"]


@pytest.mark.parametrize("idle", [0, 1])
def test_a_dummy_run_serves_the_other_ranks_tokens(idle):
    run(jobs.dummy_run, idle)


@pytest.mark.parametrize(
    ("sizes", "ours", "expected"),
    [((8, 7), True, ["fused_mc2", "mc2"]), ((257, 8), True, ["alltoall"] * 2), ((8, 7), False, [])],
    ids=["decode", "prefill", "vLLM's all-to-all"],
)
def test_eplbs_map_is_followed_through_redundant_experts_and_rearrangements(sizes, ours, expected):
    methods, placements = run(jobs.rebalanced, (FP8, DRAFT), sizes, ours)
    assert methods == expected
    for of_one_model in zip(*placements, strict=True):
        assert_moved(*of_one_model)


@pytest.mark.parametrize("ours", [True, False], ids=["our exchange", "vLLM's all-to-all"])
def test_each_rank_counts_its_own_tokens_for_eplb(ours):
    run(jobs.recorded_load, ours)


@pytest.mark.skipif(not ON_CPU, reason="the tensors lie alike on every device, and each format compiles every size")
@pytest.mark.parametrize("kind", [kind for kind in CHECKPOINTS if kind not in (FP8, DRAFT, *WITHOUT_EPLB)])
def test_eplb_moves_the_experts_of_the_other_formats(kind):
    methods, placements = run(jobs.rebalanced, (kind,))
    assert methods == ["fused_mc2" if "fp8" in kind or kind == "int8" else "mc2"]
    assert_moved(*(placement for (placement,) in placements))


@pytest.mark.parametrize("kind", WITHOUT_EPLB)
def test_eplb_stays_refused_where_vllm_cannot_load_redundant_experts(kind):
    run(jobs.refuses_eplb, kind)


@pytest.mark.gpu
def test_a_decode_graph_replays_with_new_tokens_padding_and_placement():
    assert_moved(*run(jobs.replays))


def test_a_dead_rank_is_named_within_vllms_timeout():
    with take_team() as team:
        survivor, victim = team.attempt(jobs.traced, jobs.one_rank_gone)
    assert isinstance(victim, JobFailed) and "the process died" in str(victim), victim
    assert str(survivor).startswith("rank 1 did not reach"), survivor
