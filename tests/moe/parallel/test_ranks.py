"""Several processes on loopback. Every wait is bounded, by the team or by the layer."""

import socket
from dataclasses import replace

import jobs
import pytest
import torch
from conftest import PLACES
from helpers import run_python

from tilestep import CommMethod
from tilestep.harness.families.moe.parallel import PARALLEL, parallel_cases
from tilestep.harness.measure.processes import JobFailed, Team

ALLGATHER, MC2, FUSED, ALLTOALL = CommMethod
TORCH, GPU = PLACES["torch"], PLACES["gpu"]
FP8 = pytest.mark.parametrize("format", ["fp8_block 128 128", "fp8"], ids=["blocks", "rows"])
_teams = {}


@pytest.fixture(scope="module", autouse=True)
def end_teams():
    yield
    while _teams:
        _teams.popitem()[1].__exit__()


def run(size, where, job, *arguments):
    """On a team that is kept for the next test, unless this one fails."""
    key = size, where.device.type
    team = _teams.pop(key, None) or Team(*key, timeout=60)
    results = team.run(job, where, *arguments)
    _teams[key] = team
    return results


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_method_matches_one_rank(size):
    for case, method in parallel_cases(size):
        assert run(size, TORCH, jobs.verify, case, method) == [[method] * len(case.steps)] * size


@pytest.mark.parametrize("method", CommMethod)
def test_the_kernels_match_one_rank_across_processes(kernels, method):
    if method is FUSED and kernels.backend == "ascend":
        with pytest.raises(JobFailed, match="cannot wait inside a kernel; use MC2"):
            run(2, kernels, jobs.verify, parallel_cases(2)[0][0], method)
        return
    for case in (case for case, how in parallel_cases(2) if how is method):
        if kernels.backend == "ascend" and not case.layer.runs_on_ascend:
            with pytest.raises(JobFailed, match="does not serve"):
                run(2, kernels, jobs.verify, case, method)
            continue
        assert run(2, kernels, jobs.verify, case, method) == [[method] * len(case.steps)] * 2


@pytest.mark.parametrize("method", CommMethod)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_shared_expert_is_counted_once_and_the_map_is_read_on_every_call(size, method):
    run(size, TORCH, jobs.shared_expert_once, method)
    run(size, TORCH, jobs.follows_the_map, method)


@pytest.mark.parametrize("method", CommMethod)
def test_a_nan_stays_in_its_own_token(off_ascend, method):
    if method is FUSED and off_ascend == PLACES["torch-on-gpu"]:
        pytest.skip("PyTorch cannot wait for a peer on a GPU")
    for format in ("int8", "fp8_block 32 32", *(() if method is FUSED else ("float",))):
        run(2, off_ascend, jobs.keeps_a_nan, method, format)


@pytest.mark.parametrize("method", CommMethod)
def test_no_route_is_dropped_when_all_go_to_one_expert(method):
    assert run(2, TORCH, jobs.many_rows_on_one_expert, method) == [400, 0]


@pytest.mark.parametrize(("mode", "int8"), [(None, [MC2, ALLTOALL]), ("1", [FUSED, FUSED]), ("2", [FUSED, ALLTOALL])])
def test_a_bf16_draft_layer_never_enters_the_int8_path(mode, int8):
    assert run(2, TORCH, jobs.selected, mode) == [[int8, [MC2, ALLTOALL]] * 2] * 2


def test_layers_of_one_shape_share_their_windows():
    assert run(2, TORCH, jobs.windows_are_shared) == [True, True]


def test_ranks_on_different_hosts_get_mc2_and_are_told_why():
    for method, reason in run(2, TORCH, jobs.on_different_hosts):
        assert method is MC2 and "different hosts" in reason


@pytest.mark.parametrize("method", CommMethod)
def test_a_late_rank_is_waited_for(method):
    run(2, TORCH, jobs.one_rank_late, method)


@pytest.mark.parametrize(
    ("option", "values", "message"),
    [
        ("max_decode_tokens", (4, 8), "disagree on max_decode_tokens: rank 0 has 4, and rank 1 has 8"),
        ("fused_mode", (0, 2), "disagree on fused_mode"),
        ("top_k", (1, 2), "disagree on top_k"),
        ("num_experts", (4, 8), "weights has 2 experts"),
        ("timeout", (30, 0), "timeout is 0"),
    ],
)
def test_a_mismatched_rank_is_refused_on_every_rank(option, values, message):
    assert all(message in refusal for refusal in run(2, TORCH, jobs.mismatched, option, values))


@pytest.mark.parametrize("method", [MC2, FUSED])
def test_a_forced_decode_method_refuses_too_many_tokens(method):
    run(2, TORCH, jobs.too_many_tokens, method)


@pytest.mark.parametrize("what", ["dtype", "rows"])
def test_ranks_that_disagree_in_a_fused_call_get_an_error(gpu_kernels, what):
    for where in (gpu_kernels, TORCH):
        run(2, where, jobs.disagreeing, what)


@pytest.mark.parametrize("method", [None, ALLGATHER, ALLTOALL])
def test_where_the_host_syncs_an_idle_rank_in_another_dtype_is_refused(method):
    run(2, TORCH, jobs.idle_in_another_dtype, method)


@pytest.mark.parametrize("method", [None, MC2, ALLGATHER])
@pytest.mark.parametrize(
    ("dtypes", "sizes", "message"),
    [
        ((torch.bfloat16, torch.float16), (2, 2), "x's dtype"),
        ((torch.bfloat16, torch.float32), (2, 2), "x's dtype"),
        ((torch.float32,) * 2, (5, 8), "max_rank_tokens or global_bs: rank 0 has 5, and rank 1 has 8"),
    ],
)
def test_ranks_that_disagree_in_a_sized_call_both_get_an_error(method, dtypes, sizes, message):
    assert all(message in error for error in run(2, TORCH, jobs.disagreeing_with_a_size, method, dtypes, sizes))


def test_ranks_whose_sizes_pick_different_methods_both_get_an_error():
    errors = run(2, TORCH, jobs.disagreeing_with_a_size, None, (torch.float32,) * 2, (8, 9))
    assert all("rank 0 has 8, and rank 1 has a prefill's" in error for error in errors)


@pytest.mark.parametrize("method", [MC2, ALLGATHER])
def test_with_no_sync_another_dtype_gives_nan_and_a_lasting_error(method):
    run(2, TORCH, jobs.disagreeing_with_no_sync, method)


def test_a_second_thread_in_the_same_windows_is_refused():
    run(2, TORCH, jobs.from_two_threads)


@pytest.mark.gpu
def test_layers_that_share_windows_may_use_two_streams():
    run(2, GPU, jobs.on_two_streams)


def test_vllm_ascends_operator_takes_its_own_default_group_and_float_weights():
    run(2, TORCH, jobs.operator_with_floats)


def test_vllm_ascends_operator_refuses_ranks_that_disagree():
    run(2, TORCH, jobs.operator_disagreeing)


def test_vllm_ascends_operator_keeps_an_address_table_no_longer_than_its_weights():
    assert run(2, TORCH, jobs.operator_tables) == [(1, 0)] * 2


@pytest.mark.interpreter
def test_a_rank_that_has_timed_out_leaves_a_slow_peers_window_alone():
    run(2, PLACES["interpreter"], jobs.slow_rank_is_spared)


def test_a_device_group_gets_a_host_channel_with_its_timeout():
    assert run(2, TORCH, jobs.on_a_device_group) == [17, 17]


def test_windows_that_cannot_be_made_are_tried_once():
    assert run(2, TORCH, jobs.without_room_for_windows) == [1, 1]


def test_the_kernels_run_a_large_batch_in_rounds(gpu_kernels):
    assert run(2, gpu_kernels, jobs.in_rounds) == [[FUSED]] * 2


@pytest.mark.parametrize("method", CommMethod)
def test_two_ranks_may_hold_the_shared_expert(method):
    case = next(replace(case, shared_ranks=2) for case in PARALLEL if case.shared_ranks)
    assert run(4, TORCH, jobs.verify, case, method) == [[method] * len(case.steps)] * 4


def killed(where, method, size=2):
    with Team(size, where.device.type, timeout=60) as team:
        survivor, victim, *_ = team.attempt(jobs.one_rank_gone, where, method)
    assert isinstance(victim, JobFailed) and isinstance(survivor, str), survivor
    return survivor


@pytest.mark.parametrize("method", [MC2, ALLGATHER, ALLTOALL])
def test_a_killed_rank_gives_the_others_an_error(method):
    assert killed(TORCH, method)


def test_of_four_ranks_only_the_killed_one_is_named():
    assert killed(TORCH, FUSED, 4).startswith("rank 1 did not reach")


def test_the_kernels_name_a_killed_rank(gpu_kernels):
    assert "rank 1 did not reach" in killed(gpu_kernels, FUSED)


def test_vllm_ascends_operator_takes_each_form_of_weights():
    assert run(2, TORCH, jobs.operator_forms) == [[2, 0], [0, 2]]


def test_vllm_ascends_operator_runs_on_the_kernels(kernels):
    assert run(2, kernels, jobs.operator_forms) == [[2, 0], [0, 2]]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_fused_graphs_replay_with_the_bits_of_one_rank(size):
    run(size, GPU, jobs.replays, FUSED, 1000)


@FP8
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("place", ["torch", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_fused_fp8_matches_the_oracle(place, size, format):
    assert run(size, PLACES[place], jobs.verify, jobs.wide_case(format), FUSED) == [[FUSED] * 2] * size


@FP8
@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_fused_fp8_graphs_replay_with_the_bits_of_an_eager_call(size, format):
    run(size, GPU, jobs.replays, FUSED, 100, format)


@pytest.mark.gpu
def test_mc2_is_captured_in_a_graph_under_nccl():
    run(1, GPU, jobs.replays, MC2, 20)


@pytest.mark.parametrize(
    "launcher", [(), ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")]
)
def test_check_starts_its_own_ranks_or_joins_torchrun(launcher):
    port = [f"--master-port={_free_port()}"] if launcher else []
    done = run_python(
        *launcher, *port, "-m", "tilestep", "check", "--ranks", 2, "--device", "cpu", GLOO_SOCKET_IFNAME="lo"
    )
    assert done.returncode == 0 and done.stdout.count("34 of 34 cases match") == 1, done.stderr


def test_bench_times_every_method():
    done = run_python("-m", "tilestep", "bench", "moe", "--ranks", 2, "--match", ", 1 token", "--device", "cpu")
    assert done.returncode == 0 and all(method.name in done.stdout for method in CommMethod), done.stderr


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
