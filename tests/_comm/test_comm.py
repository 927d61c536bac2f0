"""Process groups and peer memory, with two processes on loopback."""

import comm_jobs as jobs
import pytest

from tilestep.harness.measure.processes import Team


@pytest.fixture(scope="module")
def team():
    with Team(2, timeout=60) as team:
        yield team


def test_a_rank_sees_what_a_peer_wrote_into_its_zeroed_memory(team):
    assert team.run(jobs.write_to_the_other_rank) == [[0, 7, 0], [7, 0, 0]]


def test_if_one_rank_cannot_map_memory_every_rank_is_told_which(team):
    assert all(error.endswith("rank 1: full") for error in team.run(jobs.map_with_no_room_on_rank_one))


@pytest.mark.parametrize(
    ("name", "config", "bypassed"),
    [
        ("gloo", "cpu:gloo,cuda:gloo", [False, False]),
        ("undefined", "cpu:gloo", [False, True]),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", [False, True]),
    ],
)
def test_the_tensors_own_back_end_decides_whether_the_hosts_compare(team, name, config, bypassed):
    assert team.run(jobs.bypassing_the_host, name, config) == [bypassed] * 2


def test_a_group_ends_straight_after_a_collective(tmp_path):
    """Whether torch 2.7 hangs there depends on how gloo's threads are scheduled, so it takes many turns."""
    with Team(2, timeout=60) as team:
        assert team.run(jobs.leave_and_rejoin, tmp_path, 100) == [[[turn, turn + 1] for turn in range(100)]] * 2
