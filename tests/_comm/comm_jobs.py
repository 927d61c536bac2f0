"""What each rank runs in the tests of process groups and peer memory."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tilestep._comm.peer_memory import NoPeerMemory, map_peer_memory
from tilestep._comm.ranks import Ranks
from tilestep.harness.measure.processes import join_group, leave_group

CPU = torch.device("cpu")


def bypassing_the_host(name, config):
    """For a CPU's tensors and a GPU's, on a group that describes itself in this way."""
    group = dist.new_group()
    with mock.patch.multiple(dist, get_backend=lambda group: name, get_backend_config=lambda group: config):
        return [Ranks.of(group).bypass_host(torch.device(kind)) for kind in ("cpu", "cuda")]


def leave_and_rejoin(folder, times):
    rank, size, shared = dist.get_rank(), dist.get_world_size(), []
    for turn in range(times):
        shared.append(Ranks.of(None).share(turn + rank))
        leave_group()
        assert not dist.is_initialized()
        join_group(rank, size, "cpu", 60, (folder / str(turn)).as_uri())
    return shared


def write_to_the_other_rank():
    ranks = Ranks.of(None)
    buffers, _ = map_peer_memory(ranks, 3, CPU)
    buffers[1 - ranks.rank][ranks.rank] = 7
    dist.barrier()
    return buffers[ranks.rank].tolist()


def map_with_no_room_on_rank_one():
    ranks = Ranks.of(None)
    reserve = mock.Mock(side_effect=OSError("full") if ranks.rank == 1 else None)
    with mock.patch("os.posix_fallocate", reserve), pytest.raises(NoPeerMemory) as failure:
        map_peer_memory(ranks, 3, CPU)
    return str(failure.value)
