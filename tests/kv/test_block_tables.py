import copy

import numpy as np
import pytest
import torch
from helpers import CPU
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tilestep import BlockTables
from tilestep.harness.families.slots import oracle

BLOCKS, KERNEL_BLOCKS, CAPACITIES, REQUESTS = [4, 6], [4, 2], [5, 3], 3
IDS = st.lists(st.integers(0, 2**29), max_size=3)
BATCH = st.lists(st.integers(-1, REQUESTS - 1), max_size=REQUESTS)


def test_appends_overwrites_and_gathers_follow_a_list_model(where):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.tables = BlockTables(
                BLOCKS, REQUESTS, 64, CAPACITIES, where.device, KERNEL_BLOCKS, backend=where.backend
            )
            self.staged = [[[], []] for _ in range(REQUESTS)]
            self.applied = list(self.staged)

        def rows(self, group):
            ratio = BLOCKS[group] // KERNEL_BLOCKS[group]
            return [[block * ratio + j for block in ids[group] for j in range(ratio)] for ids in self.applied]

        @rule(request=st.integers(0, REQUESTS - 1), ids=st.tuples(IDS, IDS), overwrite=st.booleans())
        def append(self, request, ids, overwrite):
            new = [([] if overwrite else old) + more for old, more in zip(self.staged[request], ids, strict=True)]
            if any(len(row) > capacity for row, capacity in zip(new, CAPACITIES, strict=True)):
                with pytest.raises(ValueError, match="max_num_blocks_per_group"):
                    self.tables.append_block_ids(request, ids, overwrite)
            else:
                self.tables.append_block_ids(request, ids, overwrite)
                self.staged[request] = new

        @rule()
        def apply(self):
            self.tables.apply_staged_writes()
            self.applied = list(self.staged)

        @rule(batch=BATCH)
        def gather(self, batch):
            for group, table in enumerate(self.tables.gather_block_tables(where.ints(batch), REQUESTS)):
                rows = [self.rows(group)[request] if request >= 0 else [] for request in batch]
                rows += [[]] * (REQUESTS - len(batch))
                assert table.tolist() == [row + [0] * (table.shape[1] - len(row)) for row in rows]

        @rule(batch=BATCH)
        def slots(self, batch):
            starts, positions = [21 * row for row in range(len(batch) + 1)], list(range(21)) * len(batch)
            got = self.tables.compute_slot_mappings(where.ints(batch), where.ints(starts), where.ints(positions), 64)
            for group, sizes in enumerate(zip(BLOCKS, KERNEL_BLOCKS, strict=True)):
                assert got[group].tolist() == oracle.slots(
                    self.rows(group), sizes[0], starts, positions, 64, batch, sizes[1]
                )

        def teardown(self):
            self.apply()
            self.gather(list(range(REQUESTS)))

    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=20))


def test_an_append_after_an_overwrite_in_one_step_keeps_both(where):
    tables = BlockTables([16], 1, 8, [3000], where.device, backend=where.backend)
    tables.append_block_ids(0, (list(range(1, 2901)),), True)
    tables.apply_staged_writes()
    for ids, overwrite in (([7], False), ([1, 2], True), ([3], False), (np.array([4]), False)):
        tables.append_block_ids(0, (ids,), overwrite)
    tables.apply_staged_writes()
    assert tables.gather_block_tables(where.ints([0]), 1)[0].tolist() == [[1, 2, 3, 4] + [0] * 2996]


@pytest.mark.parametrize(
    ("request_row", "ids", "error", "message"),
    [
        (0, ([1], [1, 2, 3]), ValueError, "4 blocks in group 1"),
        (0, ([2**31], []), ValueError, "holds 2147483648"),
        (0, ([1], [2**30]), ValueError, "kernel blocks fit int32"),
        (0, ([1], [1.5]), TypeError, "not an int"),
        (0, ([1],), ValueError, "has 1 lists"),
        (0, [1, 2], TypeError, "one list of int32 block ids"),
        (0, torch.tensor([1, 2]), TypeError, "new_block_ids is"),
        (0, None, TypeError, "new_block_ids is None"),
        (3, ([1], [1]), ValueError, "req_index is 3"),
        (-1, ([1], [1]), ValueError, "req_index is -1"),
    ],
)
def test_a_refused_append_changes_nothing(request_row, ids, error, message):
    tables = BlockTables(BLOCKS, REQUESTS, 8, CAPACITIES, CPU, KERNEL_BLOCKS)
    tables.append_block_ids(0, ([8], [1]), True)
    with pytest.raises(error, match=message):
        tables.append_block_ids(request_row, ids, False)
    tables.append_block_ids(0, ([9], []), False)
    tables.apply_staged_writes()
    first, second = tables.gather_block_tables(torch.tensor([0]), 1)
    assert (first.tolist(), second.tolist()) == ([[8, 9, 0, 0, 0]], [[3, 4, 5] + [0] * 6])


def test_buffers_never_move_and_dummies_clear_them(where):
    tables = BlockTables([16, 8], 2, 10, [2, 3], where.device, slot_dtype=torch.int32, backend=where.backend)
    tables.append_block_ids(1, ([5], [6]), True)
    tables.apply_staged_writes()
    batch = (where.ints([1]), where.ints([0, 6]), where.ints(range(6)))
    gathered, slots = tables.gather_block_tables(batch[0], 2), tables.compute_slot_mappings(*batch, 6)
    assert (slots.dtype, slots.tolist()) == (torch.int32, [list(range(80, 86)), list(range(48, 54))])
    dummies = (*tables.get_dummy_block_tables(1), tables.get_dummy_slot_mappings(2))
    assert [dummy.data_ptr() for dummy in dummies] == [buffer.data_ptr() for buffer in (*gathered, slots)]
    assert not any(table.any() for table in gathered) and (slots == -1).all()


def test_out_is_filled_to_its_end_and_the_buffer_is_spared(where):
    tables = BlockTables([16], 1, 4, [1], where.device, backend=where.backend)
    tables.append_block_ids(0, ([2],), True)
    tables.apply_staged_writes()
    out = where.ints([[999] * 6], torch.int64)
    view = tables.compute_slot_mappings(where.ints([0]), where.ints([0, 2]), where.ints([0, 1]), 3, out)
    assert (view.tolist(), out.tolist()) == ([[32, 33, -1]], [[32, 33, -1, -1, -1, -1]])
    assert (tables.slot_mappings == -1).all()


def test_tables_made_in_inference_mode_work_outside_it_and_refuse_to_be_copied():
    with torch.inference_mode():
        tables = BlockTables([16], 1, 4, [1], CPU)
    assert tables.get_dummy_slot_mappings(2).tolist() == [[-1, -1]]
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(tables)


def test_a_model_may_have_no_kv_groups(where):
    tables = BlockTables([], 2, 4, [], where.device, backend=where.backend)
    tables.append_block_ids(0, (), True)
    tables.apply_staged_writes()
    assert tables.gather_block_tables(where.ints([0]), 1) == ()
    assert tables.compute_slot_mappings(where.ints([0]), where.ints([0, 1]), where.ints([0]), 2).shape == (0, 2)


@pytest.mark.gpu
def test_staging_is_safe_while_earlier_steps_are_in_flight(gpu):
    tables, batch, seen = BlockTables([16], 1, 8, [4], gpu.device), gpu.ints([0]), []
    tables.gather_block_tables(batch, 1)
    torch.cuda._sleep(10**9)  # The host now runs many steps ahead.
    for step in range(50):
        tables.append_block_ids(0, ([step, step + 1],), True)
        tables.apply_staged_writes()
        seen.append(tables.gather_block_tables(batch, 1)[0].clone())
    assert torch.cat(seen).tolist() == [[step, step + 1, 0, 0] for step in range(50)]


def test_value_checks_refuse_a_request_whose_blocks_are_still_staged(where, monkeypatch):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    tables = BlockTables([4], 2, 8, [2], where.device, backend=where.backend)
    tables.append_block_ids(0, [[1]], True)
    tables.append_block_ids(1, [[2]], True)
    tables.apply_staged_writes()
    tables.append_block_ids(0, [[3]], True)  # A new request takes the first row.

    def slots(requests):
        return tables.compute_slot_mappings(requests, where.ints([0, 1]), where.ints([0]), 1).item()

    for call in (
        lambda: slots(where.ints([0])),
        lambda: slots(None),
        lambda: tables.gather_block_tables(where.ints([0]), 1),
    ):
        with pytest.raises(ValueError, match="apply_staged_writes"):
            call()
    assert slots(where.ints([1])) == 8
    tables.apply_staged_writes()
    assert slots(where.ints([0])) == 12


@pytest.mark.gpu
def test_staged_writes_refuse_to_be_captured_and_stay_staged(gpu):
    tables, batch = BlockTables([4], 2, 8, [2], gpu.device), (gpu.ints([0]), gpu.ints([0, 1]), gpu.ints([1]), 1)
    tables.append_block_ids(0, [[3]], True)
    tables.compute_slot_mappings(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            tables.apply_staged_writes()
        slots = tables.compute_slot_mappings(*batch)
    tables.apply_staged_writes()
    graph.replay()
    assert slots.tolist() == [[13]]
