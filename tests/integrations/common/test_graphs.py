"""A capture refuses what a graph cannot repeat."""

import gc

import pytest
import torch

from tilestep import Unsupported
from tilestep.integrations.common.graphs import Capturer, NoTransfers


@pytest.mark.parametrize(
    "transfer",
    [
        lambda host, card: card.copy_(host),
        lambda host, card: host.to(card.device),
        lambda host, card: card[host.long()],
        lambda host, card: card.sum().item(),
        lambda host, card: bool(card[0]),
        lambda host, card: card.tolist(),
    ],
)
def test_a_transfer_is_refused(transfer):
    host, card = torch.zeros(3), torch.zeros(3, device="meta")
    with pytest.raises(Unsupported, match="card"), NoTransfers():
        transfer(host, card)


def test_work_that_stays_on_either_side_is_not():
    host, card = torch.ones(3), torch.zeros(3, device="meta")
    with NoTransfers():
        card[1:] = 0
        assert (card + host.sum().item()).shape == (3,) and host.tolist() == [1, 1, 1]


@pytest.mark.gpu
def test_a_capture_runs_nothing_and_a_refused_one_leaves_the_card_usable(gpu):
    capturer, count = Capturer(gpu.device), torch.zeros(2, device=gpu.device)
    first = capturer.capture(lambda: count.add_(1) * 2)
    with pytest.raises(Unsupported, match="both the host and the card"):
        capturer.capture(lambda: count.copy_(torch.ones(2).pin_memory(), non_blocking=True))
    second = capturer.capture(lambda: count.add_(10))
    assert not count.any()
    second.replay()
    first.replay()
    assert first.result.tolist() == [22, 22]


@pytest.mark.gpu
def test_another_graph_can_run_in_the_middle_of_a_capture(gpu):
    count = torch.zeros(1, device=gpu.device)
    doubling, capturer = Capturer(gpu.device).capture(lambda: count.mul_(2)), Capturer(gpu.device)

    def around():
        count.add_(1)
        capturer.insert(doubling.replay)
        count.add_(3)
        capturer.insert(doubling.replay)

    graph = capturer.capture(around)
    assert count.item() == 0
    graph.replay()
    graph.replay()
    assert count.item() == 50


@pytest.mark.gpu
def test_an_older_graph_is_not_collected_during_a_capture(gpu):
    capturer, count = Capturer(gpu.device), torch.zeros(1, device=gpu.device)
    cycles = [[Capturer(gpu.device).capture(lambda: count.add_(1))]]
    cycles[0].append(cycles[0])

    def make_garbage():
        cycles.clear()
        return count.add_(2), [[] for _ in range(10**6)]

    capturer.capture(make_garbage).replay()
    assert count.item() == 2 and gc.isenabled()
