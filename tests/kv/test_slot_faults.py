"""Inputs on which slot kernels have failed, with both gathers."""

import pytest
import torch
from helpers import assert_same, spaced

from tilestep import BlockTables, compute_slot_mapping
from tilestep.harness.cases import poisoned_allocations

pytestmark = pytest.mark.parametrize("gather", ["direct", "windowed"])


@pytest.fixture
def slots(where, gather):
    def compute(table, block, positions, starts=None, **options):
        options = {name: where.ints(value) if isinstance(value, list) else value for name, value in options.items()}
        table = table if isinstance(table, torch.Tensor) else where.ints(table)
        batch = (where.ints([0, len(positions)] if starts is None else starts), where.ints(positions, torch.int64))
        with poisoned_allocations():
            return compute_slot_mapping(table, block, *batch, gather=gather, backend=where.backend, **options).tolist()

    return compute


def test_a_stale_tail_is_cleared(where, slots):
    out = where.ints([999] * 6, torch.int64)
    assert slots([[5]], 16, [0, 1, 2, 0], [0, 3], out=out) == [80, 81, 82, -1, -1, -1]
    assert slots([[5]], 16, [0, 1, 2, 0], [0], out=out) == [-1] * 6


@pytest.mark.parametrize("request_row", [-1, 1, 2**31 - 1])
def test_a_dummy_or_unknown_request_does_not_land_on_block_zero(slots, request_row):
    assert slots([[0]], 16, [0, 1], idx_mapping=[request_row]) == [-1, -1]


def test_a_column_does_not_run_into_the_next_row(slots):
    assert slots([[3], [7]], 16, [2, 18]) == [50, -1]


def test_negative_positions_and_entries_are_padding(slots):
    assert slots([[3, -1]], 16, [-1, -16, 16, 0]) == [-1, -1, -1, 48]


def test_a_huge_position_is_not_narrowed_into_the_row(slots):
    assert slots([[3]], 16, [2**36, 2**63 - 1, 1]) == [-1, -1, 49]


def test_more_tokens_than_the_buffer_is_an_error_before_any_write(where, gather, slots):
    out = where.ints([999] * 104, torch.int64)
    with pytest.raises(ValueError, match=r"110 tokens.*104"):
        slots([[0] * 7], 16, list(range(110)), out=out)
    tables = BlockTables([16], 1, 104, [7], where.device, gather=gather, backend=where.backend)
    tables.slot_mappings.fill_(999)
    with pytest.raises(ValueError, match=r"110 tokens.*104"):
        tables.compute_slot_mappings(where.ints([0]), where.ints([0, 110]), where.ints(range(110)), 104)
    assert (out == 999).all() and (tables.slot_mappings == 999).all()


def test_context_parallelism_skips_a_replicated_group(where, gather):
    tables = BlockTables(
        [4, 4], 1, 4, [2, 2], where.device, None, 2, 1, dcp_sharded=[True, False], gather=gather, backend=where.backend
    )
    tables.append_block_ids(0, ([3, 7], [3, 7]), True)
    tables.apply_staged_writes()
    got = tables.compute_slot_mappings(where.ints([0]), where.ints([0, 4]), where.ints(range(4)), 4)
    assert got.tolist() == [[-1, 12, -1, 13], [12, 13, 14, 15]]


def test_a_slot_does_not_wrap(where, slots):
    assert slots([[2**24]], 128, [1]) == [2147483649]
    assert slots([[2**24, 2**24 - 1]], 128, [1, 255], out=where.ints([0, 0])) == [-1, 2**31 - 1]


@pytest.mark.parametrize("block_id", [2**24 + 1, 0x7F800001, 0x7FC00000, 2**31 - 1])
def test_block_ids_do_not_pass_through_fp32(slots, block_id):
    assert slots([[block_id]], 16, [0]) == [block_id * 16]


def test_positions_may_outrun_the_window(slots):
    assert slots([list(range(1000, 1300))], 16, [0, 2048]) == [16000, 18048]


def test_a_long_row_is_not_staged_whole(slots):
    assert slots([list(range(131072))], 16, [2097151]) == [2097151]


def test_rotary_positions_are_refused(slots):
    with pytest.raises(ValueError, match=r"positions has shape \[3, 2\]"):
        slots([[0]], 16, [[0, 1]] * 3)


def test_starts_may_be_longer_than_the_batch(slots):
    assert slots([[3], [7]], 16, [0, 1, 2], [0, 1, 2, 0, 0], idx_mapping=[1]) == [112, -1, -1]


def test_starts_padded_with_minus_one_spare_the_real_requests(slots):
    assert slots([[3], [7], [9], [11]], 16, [0, 1, 0, 1, 0], [0, 2, 4, -1, -1]) == [48, 49, 112, 113, -1]


def test_table_offsets_do_not_wrap(where, slots):
    assert slots(where.far_apart(where.ints([[1], [2], [3]]), axis=0), 16, [5], idx_mapping=[2]) == [53]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_strides_and_index_dtypes(where, gather, dtype):
    table, starts, positions, mapping, out = (
        spaced(where.ints(values, dtype)) for values in ([[1, 2], [3, 4]], [0, 2, 3], [0, 7, 5], [1, 0], [9] * 4)
    )
    options = {"idx_mapping": mapping, "kernel_block_size": 5, "gather": gather, "backend": where.backend}
    assert_same(
        compute_slot_mapping(table, 10, starts, positions, out=out, **options), where.ints([15, 22, 10, -1], dtype)
    )


def test_the_callers_tensors_can_still_be_resized(gather):
    table, starts, positions, out = map(torch.tensor, ([[7, 2]], [0, 2], [0, 1], [0, 0]))
    assert compute_slot_mapping(table, 4, starts, positions, gather=gather, out=out).tolist() == [28, 29]
    assert all(len(tensor.resize_(64)) == 64 for tensor in (table, starts, positions, out))
