from itertools import pairwise

import pytest
import torch
from helpers import CPU, Work, assert_same, cloned
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import causal_conv1d_fn, causal_conv1d_update
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase

# Few enough that a GPU run is not all compilation.
LAYERS = st.sampled_from([(8, 4, torch.bfloat16), (5, 2, torch.float32), (24, 6, torch.float16)])
LENGTHS = st.lists(st.integers(0, 20), min_size=1, max_size=5)


@given(layer=LAYERS, lengths=LENGTHS, channel_first=st.booleans(), data=st.data())
def test_any_packing_gives_each_sequence_the_bits_that_it_gets_alone(where, layer, lengths, channel_first, data):
    fresh = data.draw(st.sets(st.integers(0, 4)))
    case = PrefillCase("", lengths, *layer, fresh=fresh, channel_first=channel_first)
    together = case.arguments(where.device, where.backend)
    alone, expected = cloned(together), case.expected(together)
    y = case.run(together)
    case.compare(together, y, expected)
    for index, (start, end) in enumerate(pairwise(together["query_start_loc"].tolist())):
        own = {name: alone[name][index : index + 1] for name in ("cache_indices", "has_initial_state")}
        own.update(x=alone["x"][:, start:end], query_start_loc=where.ints([0, end - start]))
        assert_same(case.run({**alone, **own}), y[:, start:end])
    assert_same(alone["conv_states"], together["conv_states"])


@given(layer=LAYERS, pieces=st.lists(st.tuples(st.integers(0, 11), st.booleans()), min_size=1, max_size=5))
def test_any_split_into_prefills_and_updates_equals_one_pass(where, layer, pieces):
    case = PrefillCase("", [sum(length for length, _ in pieces)], *layer)
    whole = case.arguments(where.device, where.backend)
    split, y, done = cloned(whole), case.run(whole), 0
    for length, by_update in pieces:
        x = split["x"][:, done : done + length]
        if by_update:
            layer_tensors = (split["conv_states"], split["weight"], split["bias"])
            got = causal_conv1d_update(x[None], *layer_tensors, "silu", split["cache_indices"], backend=where.backend)[
                0
            ]
        else:
            got = case.run({**split, "x": x, "query_start_loc": where.ints([0, length])})
        assert_same(got, y[:, done : done + length])
        done += length
    assert_same(split["conv_states"], whole["conv_states"])


@given(layer=LAYERS, accepted=st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_speculation_equals_decoding_only_the_accepted_tokens(where, layer, accepted):
    case = UpdateCase("", [3], *layer, form="batched", spare_columns=2, accepted=[1])
    drafting = case.arguments(where.device, where.backend)
    plain = {**cloned(drafting), "num_accepted_tokens": None}
    for step, count in enumerate(accepted):
        x = case.arguments(where.device, seed=step + 1)["x"]
        assert_same(case.run({**drafting, "x": x})[..., :count], case.run({**plain, "x": x[..., :count]}))
        drafting["num_accepted_tokens"].fill_(count)


@settings(max_examples=10)
@given(starts=st.lists(st.integers(-40, 60), min_size=2, max_size=6))
def test_rubbish_starts_touch_nothing_outside_the_tensors(where, starts):
    room, pool = torch.zeros(60, 8, device=where.device), torch.zeros(7, 8, 3, device=where.device)
    x, weight, out, state = torch.ones_like(room[:20]), torch.ones_like(room[:8, :4]), room[20:40], pool[1:-1]
    causal_conv1d_fn(x.t(), weight, None, state, where.ints(starts), out=out.t(), backend=where.backend)
    causal_conv1d_update(
        x, state, weight, query_start_loc=where.ints(starts), max_query_len=20, out=out, backend=where.backend
    )
    assert not room[:20].any() and not room[40:].any() and not pool[[0, -1]].any()


@pytest.mark.parametrize("case", [UpdateCase("", [1] * 3, 16), UpdateCase("", [9, 0, 2], 16, form="packed")])
def test_the_update_works_in_place(where, case):
    arguments = case.arguments(where.device, where.backend)
    expected = case.expected(arguments)
    assert case.run({**arguments, "out": arguments["x"]}) is arguments["x"]
    case.compare(arguments, arguments["x"], expected)


@pytest.mark.parametrize("channel_first", [False, True])
def test_the_result_has_the_memory_order_of_x(where, channel_first):
    case = PrefillCase("", [5], 16, channel_first=channel_first, margin=8)
    assert case.run(case.arguments(where.device, where.backend)).stride() == ((5, 1) if channel_first else (1, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [2048, 5376])
def test_large_calls_give_the_bits_of_small_ones(gpu, dim):
    case = PrefillCase("", [7, *[1, 0, 5] * 400, 3000, 9], dim, fresh=[1], spare_tokens=100)
    case.verify(gpu.device)
    arguments = case.arguments(gpu.device)
    first = {name: arguments[name][:1] for name in ("cache_indices", "has_initial_state")}
    alone = case.run({**cloned(arguments), **first, "x": arguments["x"][:, :7], "query_start_loc": gpu.ints([0, 7])})
    assert_same(case.run(arguments)[:, :7], alone)


def test_the_search_finds_every_sequence_among_many(kernels):
    lengths = [0] * (1100 if kernels.backend == "triton" else 130)  # Three steps of its wide search.
    lengths[0], lengths[31], lengths[32], lengths[-77], lengths[-1] = 3, 9, 1, 17, 2
    PrefillCase("", lengths, 3, dtype=torch.float32, width=2).verify(kernels.device, kernels.backend)


@pytest.mark.parametrize(
    ("small", "large"), [([8000], [80000]), ([1] * 99 + [800], [1] * 999 + [8000])], ids=["tokens", "sequences"]
)
def test_the_torch_back_end_does_linear_work(small, large):
    totals = []
    for lengths in (small, large):
        case = PrefillCase("", lengths, 32)
        arguments = case.arguments(CPU)
        with Work() as work:
            case.run(arguments)
        totals.append(work.total)
    assert totals[1] <= 10.5 * totals[0]
