"""The `slots` part in vLLM Ascend's block tables. The self-check runs their own Triton kernel beside ours."""

import pytest
import torch
from ascend_layers import block_tables, delta_layer, score
from helpers import assert_same

from tilestep.harness.families.slots import oracle
from tilestep.integrations.vllm_ascend import slots

REQUESTS, STARTS, POSITIONS = [4, -1, 0, 5], [0, 1, 3, 43, 44], [77, 0, 0, *range(30, 70), 95]
SHARDED = {"cp_size": 2, "cp_rank": 1, "cp_interleave": 2, "dcp_sharded": [True, False, True]}


def compute(tables, **options):
    positions = torch.tensor(POSITIONS + [9] * 20)
    batch = torch.tensor(REQUESTS, dtype=torch.int32), torch.tensor(STARTS, dtype=torch.int32), positions
    return tables.compute_slot_mappings(*batch, num_tokens_padded=48, **options)


def expected(tables, options):
    def of_group(index, table):
        if not options.get("slot_mapping_enabled", [True] * 3)[index]:
            return [-1] * 48
        cp = (2, 1, 2) if options.get("dcp_sharded", [False] * 3)[index] else (1, 0, 1)
        return oracle.slots(table.gpu.tolist(), tables.block_sizes[index], STARTS, POSITIONS, 48, REQUESTS, cp=cp)

    return torch.tensor([of_group(*each) for each in enumerate(tables.block_tables)], dtype=torch.int32)


@pytest.mark.parametrize(
    "options", [{}, {"slot_mapping_enabled": [True, False, True]}, SHARDED], ids=["plain", "disabled", "sharded"]
)
def test_the_tables_give_the_oracles_slots(start, engine, warnings, options):
    finish, tables = start("slots"), block_tables(**options)
    delta_layer(engine)
    want = expected(tables, options)
    finish(tables)
    assert_same(compute(tables), want)
    assert_same(tables.slot_mappings[:, :48], want)
    out = torch.zeros(3, 50, dtype=torch.int32)
    assert_same(compute(tables, out=out), want)
    assert (out[:, 44:] == -1).all() and (tables.slot_mappings[:, 44:] == -1).all()
    assert score("compute_slot_mappings") == (2, 0) and score("slot_layers") == (1, 0) and warnings() == []


def test_the_self_check_leaves_the_tables_as_it_found_them(start, engine):
    finish, tables = start("slots"), block_tables()
    delta_layer(engine)
    tensors = [tables.slot_mappings, *(table.gpu for table in tables.block_tables)]
    before = [tensor.clone() for tensor in tensors]
    finish(tables)
    assert score("slot_layers") == (1, 0)
    assert_same(tensors, before)


def test_a_kernel_that_is_wrong_in_one_slot_is_left_out(start, engine, warnings, monkeypatch):
    def wrong(*arguments, **keywords):
        right(*arguments, **keywords)[2] += 1

    right = slots.compute_slot_mapping
    monkeypatch.setattr(slots, "compute_slot_mapping", wrong)
    finish, tables = start("slots"), block_tables()
    delta_layer(engine)
    finish(tables)
    assert "leaves slot mapping to vLLM: the self-check failed" in warnings()[0]
    assert_same(compute(tables), expected(tables, {}))
    assert score("compute_slot_mappings") == (0, 1) and score("slot_layers") == (0, 1)


def test_tables_that_have_lost_a_field_are_left_to_the_engine(start, engine, warnings):
    finish, tables = start("slots"), block_tables()
    delta_layer(engine)
    del tables.block_sizes
    finish(tables)
    assert score("slot_layers") == (0, 1) and "have no block_sizes" in warnings()[0]
