"""Inputs on which conv kernels have failed. The weight is [1000, 100, 10, 1], so the digits of y spell its window."""

import pytest
import torch
from helpers import NAN, assert_same, captured, spaced

from tilestep import causal_conv1d_fn, causal_conv1d_update
from tilestep.harness.cases import poisoned_allocations
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase

GUARD = -7.0


class Pool:
    """State lines for one channel, between guard lines."""

    def __init__(self, where, lines):
        self.where = where
        self.weight = where.floats([[1000, 100, 10, 1]])
        guard = [GUARD] * len(lines[0])
        self.guarded = where.floats([guard, *lines, guard])[:, None]
        self.state = self.guarded[1:-1]

    def prefill(self, x, starts, lines, resumes, **options):
        where = self.where
        metadata = (where.ints(starts), where.ints(lines), where.flags(resumes))
        with poisoned_allocations():
            y = causal_conv1d_fn(
                where.floats([x]), self.weight, None, self.state, *metadata, None, backend=where.backend, **options
            )
        return y[0].tolist()

    def update(self, x, lines, **options):
        where = self.where
        options = {name: where.ints(value) if isinstance(value, list) else value for name, value in options.items()}
        with poisoned_allocations():
            y = causal_conv1d_update(
                where.floats(x),
                self.state,
                self.weight,
                None,
                None,
                where.ints(lines),
                backend=where.backend,
                **options,
            )
        return y.flatten().tolist()

    @property
    def lines(self):
        assert (self.guarded[[0, -1]] == GUARD).all()
        return self.state[:, 0].tolist()


@pytest.mark.parametrize("padding", [-1, -5, 2, 2**31 - 1])
def test_padding_spares_the_pool_and_gives_zeros(where, padding):
    pool = Pool(where, [[9, 9, 9], [1, 2, 3]])
    assert pool.update([[4], [NAN]], [1, padding]) == [1234, 0]
    assert pool.prefill([NAN, NAN, 5], [0, 2, 3], [padding, 1], [True, True]) == [0, 0, 2345]
    assert pool.lines == [[9, 9, 9], [3, 4, 5]]


def test_line_zero_is_real_unless_it_is_the_null_block(where):
    pool = Pool(where, [[1, 2, 3], [5, 6, 7]])
    assert pool.update([[4], [8]], [0, 1], null_block_id=0) == [0, 5678]
    assert pool.prefill([4, 9], [0, 1, 2], [0, 1], [True, True], null_block_id=0) == [0, 6789]
    assert pool.prefill([4, 1], [0, 1, 2], [0, 1], [True, True], pad_slot_id=1) == [1234, 0]
    assert pool.lines == [[2, 3, 4], [7, 8, 9]]


def test_an_int64_index_is_not_narrowed_into_the_pool(where):
    pool = Pool(where, [[1, 2, 3]])
    lines = where.ints([2**32], torch.int64)
    y = causal_conv1d_update(where.floats([[4]]), pool.state, pool.weight, None, None, lines, backend=where.backend)
    assert (y.tolist(), pool.lines) == ([[0]], [[1, 2, 3]])


def test_a_new_request_does_not_read_the_last_owners_state(where):
    pool = Pool(where, [[NAN] * 3, [NAN] * 3])
    assert pool.prefill([4], [0, 1], [0], [False]) == [4]
    assert pool.update([[4]], [1], has_initial_state=[0]) == [4]
    assert pool.lines == [[0, 0, 4], [0, 0, 4]]


def test_every_packed_sequence_is_served_as_if_alone(where):
    start = [[line, line + 1, line + 2] for line in range(6)]
    pool, digits = Pool(where, start), [token % 10 for token in range(67)]
    y = pool.prefill([8, *digits, 4, 5, 6], [0, 1, 1, 68, 71], [5, 2, -1, 0], [True] * 4)
    assert y == [5678, *[0] * 67, 124, 1245, 2456]
    assert pool.lines == [[4, 5, 6], *start[1:5], [6, 7, 8]]


def test_fewer_tokens_than_the_history(where):
    pool = Pool(where, [[1, 2, 3, 9]])
    assert pool.prefill([4, 5], [0, 2], [0], [True]) == [1234, 2345]
    assert pool.lines == [[3, 4, 5, 9]]


def test_rejected_drafts_leave_the_window(where):
    pool = Pool(where, [[1, 2, 3, 4, 5]])
    assert pool.update([[[7, 8, 9]]], [0], num_accepted_tokens=[2]) == [2347, 3478, 4789]
    assert pool.lines == [[3, 4, 7, 8, 9]]


@pytest.mark.parametrize(("accepted", "first"), [(-3, 1237), (0, 1237), (3, 3457), (99, 3457)])
def test_the_accepted_count_is_clamped_to_the_line(where, accepted, first):
    assert Pool(where, [[1, 2, 3, 4, 5]]).update([[7]], [0], num_accepted_tokens=[accepted]) == [first]


def test_a_ragged_update_shifts_by_its_own_length(where):
    pool = Pool(where, [[1, 2, 3]])
    assert pool.update([[9]], [0], query_start_loc=[0, 1], max_query_len=2) == [1239]
    assert pool.lines == [[2, 3, 9]]


def test_a_sequence_outside_the_tokens_or_over_its_limit_is_padding(where):
    pool = Pool(where, [[1, 2, 3], [5, 6, 7]])
    assert pool.prefill([NAN, 4, 8, 8], [1, 2, 9], [0, 1], [True, True]) == [0, 1234, 0, 0]
    assert pool.update([[8], [8], [5]], [1, 0], query_start_loc=[0, 2, 3], max_query_len=1) == [0, 0, 2345]
    assert pool.lines == [[3, 4, 5], [5, 6, 7]]


def test_starts_padded_with_minus_one_spare_the_real_sequences(where):
    pool = Pool(where, [[0, 0, 0], [0, 0, 0], [9, 9, 9]])
    starts, lines = [0, 2, 4, -1, -1], [0, 1, 2, -1]
    assert pool.update([[1], [2], [3], [4], [NAN]], lines, query_start_loc=starts, max_query_len=2) == [1, 12, 3, 34, 0]
    y = pool.prefill([1] * 40 + [NAN], [0, 20, 40, -1, -1], lines, [False] * 4)
    assert y == [1, 11, 111, *[1111] * 17] * 2 + [0]
    assert pool.lines == [[1, 1, 1], [1, 1, 1], [9, 9, 9]]


def test_a_batch_may_be_all_padding(where):
    assert Pool(where, [[1, 2, 3]]).update([[NAN], [NAN]], [0], query_start_loc=[0, 0], max_query_len=0) == [0, 0]


def test_a_column_stride_between_31_and_32_bits(where):
    state = where.far_apart(where.floats([[[1, 2]]]).half(), axis=2, stride=2**31 + 64)
    weight, accepted = where.floats([[100, 10, 1]]), where.ints([1])
    y = causal_conv1d_update(where.floats([[3]]), state, weight, num_accepted_tokens=accepted, backend=where.backend)
    assert (y.tolist(), state.tolist()) == ([[123]], [[[2, 3]]])


def test_column_zero_of_two_dimensional_indices_is_used(where):
    assert Pool(where, [[5, 6, 7], [1, 2, 3]]).update([[4]], [[1, 0]]) == [1234]


def test_offsets_do_not_wrap_at_32_bits(where):
    weight, starts = where.floats([[1000, 100, 10, 1]] * 8), where.ints([0, 3])
    x = where.far_apart(where.floats([[1, 2, 3]] * 8).half(), axis=1)
    y = causal_conv1d_fn(x, weight, None, None, starts, activation=None, backend=where.backend)
    assert y.tolist() == [[1, 12, 123]] * 8
    state = where.far_apart(torch.zeros(3, 8, 3, dtype=torch.half), axis=0)
    causal_conv1d_fn(x, weight, None, state, starts, where.ints([2]), backend=where.backend)
    y = causal_conv1d_update(x.t()[None].mT, state, weight, None, None, where.ints([2]), backend=where.backend)
    assert y.tolist() == [[[1231, 2312, 3124]] * 8]  # fp16 rounds 3123.


def test_engine_strides_are_used_as_they_are(where):
    case = PrefillCase("", [5, 1, 20], 520, dtype=torch.float32)
    arguments = case.arguments(where.device, where.backend)
    expected = case.expected(arguments)
    for name, strides in (("conv_states", (65536, 1, 768)), ("x", (1, 548))):
        given = arguments[name]
        arguments[name] = torch.empty_strided(given.shape, strides, device=where.device).copy_(given)
    for name in ("query_start_loc", "cache_indices", "has_initial_state"):
        arguments[name] = spaced(arguments[name])
    case.compare(arguments, case.run(arguments), expected)


@pytest.mark.parametrize(
    "case",
    [PrefillCase("", [5, 1, 11], 16), UpdateCase("", [2, 2], 16, form="batched", accepted=[2, 1], spare_columns=1)],
    ids=["prefill", "update"],
)
def test_any_strides_give_the_same_bits(where, case):
    plain = case.arguments(where.device, where.backend)
    odd = {name: spaced(value) if isinstance(value, torch.Tensor) else value for name, value in plain.items()}
    out = spaced(torch.full_like(plain["x"], NAN))
    assert case.run({**odd, "out": out}) is out
    assert_same(out, case.run(plain))
    assert_same(odd[case.state_name], plain[case.state_name])


@pytest.mark.gpu
def test_the_state_write_never_overtakes_its_read(gpu):
    weight, start = gpu.floats([[1000, 100, 10, 1]] * 4096), gpu.floats([1, 2, 3])[:, None].expand(256, 3, 4096)
    x, starts = torch.full((256, 4096), 4.0, device=gpu.device), gpu.ints(range(257))
    resumes, wrong = gpu.flags([True] * 256), 0
    for _ in range(1000):
        wrong += (causal_conv1d_update(x, start.clone().mT, weight) != 1234).sum()
        wrong += (causal_conv1d_fn(x.t(), weight, None, start.clone().mT, starts, None, resumes, None) != 1234).sum()
    assert wrong == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [PrefillCase("", [3, 5], 136), UpdateCase("", [3, 5], 136, form="packed")], ids=["prefill", "update"]
)
def test_lengths_are_not_frozen_in_a_graph(gpu, case):
    arguments = case.arguments(gpu.device)
    if "max_query_len" in arguments:
        arguments["max_query_len"] = 8
    graph, result = captured(lambda: case.run(arguments))
    arguments["query_start_loc"].copy_(gpu.ints([0, 8, 8]))
    expected, eager = case.expected(arguments), {**arguments, case.state_name: arguments[case.state_name].clone()}
    graph.replay()
    case.compare(arguments, result, expected)
    assert_same(result, case.run(eager))


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_an_update_ignores_autocast(sequences, dtype, other):
    x, state, weight = (torch.ones(shape, dtype=dtype) for shape in [(sequences, 8), (sequences, 8, 3), (8, 4)])
    with torch.autocast("cpu", dtype=other):
        assert_same(causal_conv1d_update(x, state, weight), 4 * x)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("prefilled", [0, 3, 8])
def test_a_nan_spoils_exactly_the_windows_that_hold_it(where, activation, prefilled):
    """Even a tap of zero passes it on, and so does the pool."""
    x, weight = where.floats([[1, 2, NAN, 4, 5, 6, 7, 8]]), where.floats([[1, 0, -1, 0]])
    state, options = where.floats([[[0, 0, 0]]]), {"activation": activation, "backend": where.backend}
    pieces = [causal_conv1d_fn(x[:, :prefilled], weight, None, state, where.ints([0, prefilled]), **options)]
    pieces += [causal_conv1d_update(x[:, t : t + 1], state, weight, **options) for t in range(prefilled, 8)]
    assert torch.cat(pieces, 1).isnan().tolist() == [[False] * 2 + [True] * 4 + [False] * 2]
