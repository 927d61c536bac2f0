import pytest
import torch
from helpers import assert_same, captured
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import compute_slot_mapping
from tilestep.harness.cases import starts_of
from tilestep.harness.families.slots import oracle
from tilestep.harness.families.slots.cases import SlotCase
from tilestep.kv.tiles import SlotTiles

# The block size, the kernel block size and the interleave.
BLOCKS = st.sampled_from([(16, 16, 1), (24, 6, 4)])


@pytest.mark.parametrize("gather", ["direct", "windowed"])
@pytest.mark.parametrize("cp_size", [1, 2, 3, 4])
@settings(max_examples=8)
@given(blocks=BLOCKS, runs=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 150), st.integers(1, 4)), max_size=4))
def test_each_token_has_one_owner_and_the_oracles_slot(where, gather, cp_size, blocks, runs):
    block, kernel_block, interleave = blocks
    table = (torch.arange(4 * 160).view(4, -1) * 7919 % 641).tolist()  # Distinct ids.
    positions = [first + step * index for first, length, step in runs for index in range(length)]
    starts = starts_of([length for _, length, _ in runs])
    owners = torch.zeros(len(positions), dtype=torch.int64)
    for rank in range(cp_size):
        got = compute_slot_mapping(
            where.ints(table),
            block,
            where.ints(starts),
            where.ints(positions, torch.int64),
            kernel_block_size=kernel_block,
            cp_size=cp_size,
            cp_rank=rank,
            cp_interleave=interleave,
            gather=gather,
            backend=where.backend,
        ).cpu()
        cp = (cp_size, rank, interleave)
        assert got.tolist() == oracle.slots(table, block, starts, positions, len(positions), None, kernel_block, cp)
        assert len(got[got >= 0].unique()) == (got >= 0).sum()
        owners += got >= 0
    assert (owners == 1).all()


@pytest.mark.parametrize("gather", ["direct", "windowed"])
@pytest.mark.parametrize(
    "lengths",
    [[0, 1, 0, 0, 3] * 130, [70000, 0, 1, 5000], [0, 1, 300, 0, 2, 128, 81] * 20 + [1] * 160],
    ids=["many requests", "many tokens", "long requests between the sampled ones"],
)
def test_large_batches(where, gather, lengths):
    SlotCase("", lengths, context=20, gather=gather).verify(where.device, where.backend)


@given(starts=st.lists(st.integers(-300, 600), min_size=1, max_size=6))
def test_rubbish_starts_touch_nothing_outside_the_tensors(where, starts):
    room, table = where.ints([999] * 600, torch.int64), where.ints([[999]] * 2 + [[1]] * 2 + [[999]] * 2)
    positions = where.ints([3] * 200, torch.int64)
    compute_slot_mapping(table[2:4], 16, where.ints(starts), positions, out=room[200:400], backend=where.backend)
    assert set(room[200:400].tolist()) <= {-1, 19}
    assert (room[:200] == 999).all() and (room[400:] == 999).all()


@pytest.mark.parametrize("kernel_block", [1, 7, 16, 128, 5000])
def test_the_window_covers_any_run_of_positions(kernel_block):
    tiles = SlotTiles(tokens=1024, samples=32, warps=4, windowed=1)
    widest = max((first + tiles.tokens - 1) // kernel_block + 1 for first in range(kernel_block))
    assert widest <= tiles.window(kernel_block) <= 2 * widest


@pytest.mark.gpu
@pytest.mark.parametrize("gather", ["direct", "windowed"])
def test_a_graph_follows_the_index_tensors_and_the_tables(gpu, gather):
    case = SlotCase("", [3, 200, 1], (16, 8), padded=300, gather=gather)
    arguments = case.arguments(gpu.device)
    tables, other = arguments["tables"], case.arguments(gpu.device, seed=5)
    graph, (slots, gathered) = captured(
        lambda: (case.run(arguments), tables.gather_block_tables(arguments["idx_mapping"], 3))
    )
    other["query_start_loc"].copy_(gpu.ints([0, 100, 100, 150]))
    for name in ("idx_mapping", "query_start_loc", "positions"):
        arguments[name].copy_(other[name])
    for request, ids in enumerate(other["blocks"]):
        tables.append_block_ids(request, ids, True)
    tables.apply_staged_writes()
    graph.replay()
    assert_same(slots, case.expected(other))
    assert gathered[1].tolist() == [other["blocks"][request][1] for request in other["idx_mapping"].tolist()]
