import pytest
import torch
from helpers import assert_same
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.block_table import BlockTables

import tilestep
from tilestep.integrations.vllm import counts

DEVICE = torch.device(current_platform.device_type)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def score(name):
    return counts()[name]["served"], counts()[name]["declined"]


def filled_tables(**options):
    tables = BlockTables([4, 6, 16], 3, 20, [9, 7, 2], DEVICE, **options)
    for table in tables.block_tables:
        table.gpu.random_(1, 2**31 - 1)
    return tables


BATCH = ints(2, -1, 0), ints(0, 5, 6, 13, 13), torch.tensor([*range(20, 25), 0, *range(3, 10), *[1] * 7])
BATCH = [tensor.to(DEVICE) for tensor in BATCH]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("cp", [{}, {"cp_size": 2, "cp_rank": 1, "cp_interleave": 2}])
def test_slots_come_from_each_groups_own_table(start, backend, cp):
    start(backend=backend)
    tables = filled_tables(**cp, slot_mapping_enabled=[True, True, False], dcp_sharded=[True, False, True])
    rows, starts, positions = BATCH

    def expected():
        slots = [
            tilestep.compute_slot_mapping(table.gpu, size, starts, positions, idx_mapping=rows, **options)
            for table, size, options in zip(tables.block_tables, (4, 6), (cp, {}), strict=False)
        ]
        return torch.stack([*slots, torch.full_like(positions, -1)])

    got = tables.compute_slot_mappings(*BATCH, 16)
    assert got.data_ptr() == tables.slot_mappings.data_ptr()
    assert_same((got, tables.slot_mappings), (expected()[:, :16], expected()))

    # A table that moves is found again when vLLM records the addresses.
    tables.block_tables[1].gpu = tables.block_tables[1].gpu // 2
    tables.init_block_table_layout_tensors()
    assert tables.block_table_ptrs[1] == tables.block_tables[1].gpu.data_ptr()
    shorter = torch.zeros(3, 15, dtype=torch.int64, device=DEVICE)
    assert_same(tables.compute_slot_mappings(*BATCH, 15, out=shorter), expected()[:, :15])
    assert score("compute_slot_mappings") == (2, 0)


def test_an_interleave_that_splits_a_block_is_left_to_vllm(start, warnings):
    start(spy=True)
    tables = filled_tables(cp_size=2, cp_interleave=4)
    assert tables.compute_slot_mappings(*BATCH, 16).given["num_tokens_padded"] == 16
    assert score("compute_slot_mappings") == (0, 1) and "cp_interleave is 4" in warnings()[0]
