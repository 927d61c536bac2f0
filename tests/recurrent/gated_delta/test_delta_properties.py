"""What holds for any sequence: its result depends neither on how it is cut up nor on its neighbours."""

from dataclasses import replace

import pytest
import torch
from delta_inputs import only_sequence, verified
from helpers import assert_same, cloned
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import gated_delta_fn, gated_delta_update
from tilestep._runtime.plans import forget_plans
from tilestep.harness.families.delta.cases import PrefillCase, UpdateCase, require_close_rows
from tilestep.harness.families.delta.tables import CHECKS, QWEN
from tilestep.recurrent.gated_delta.tiles import DeltaShape

POOLS = ("conv_states", "states")
COLUMNS = 4
# A step is ("prefill", tokens), ("decode", tokens) or ("speculate", tokens that are kept, drafts that are not).
PLAIN_STEPS = st.tuples(st.just("prefill"), st.integers(0, 70)) | st.tuples(st.just("decode"), st.integers(1, 3))
SPECULATIVE_STEPS = st.integers(1, COLUMNS).flatmap(
    lambda kept: st.tuples(st.just("speculate"), st.just(kept), st.integers(0, COLUMNS - kept))
)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 0.015)])
@settings(max_examples=10)
@given(st.lists(PLAIN_STEPS, min_size=1, max_size=3), st.lists(SPECULATIVE_STEPS, max_size=3), st.booleans())
def test_any_split_equals_one_pass(off_ascend, dtype, bound, plain, speculative, interleaved):
    steps, ints = [*plain, *speculative], off_ascend.ints
    case = PrefillCase("", [sum(step[1] for step in steps)], dtype=dtype, interleaved=interleaved, fresh=[0])
    whole = case.arguments(off_ascend.device, off_ascend.backend)
    want, weights = case.expected(whole), whole["weights"]
    conv_states = whole["conv_states"].new_full((COLUMNS, len(weights.conv_weight), 2 + COLUMNS), torch.nan)
    states = whole["states"].new_full((COLUMNS, *whole["states"].shape[1:]), torch.nan)
    lines, done, accepted, pieces = ints([[2, 0, 3, 1]]), 0, 1, []
    for kind, kept, *rejected in steps:
        length = kept + sum(rejected)
        qkvz, ba = (whole[name][done : done + kept] for name in ("qkvz", "ba"))
        qkvz, ba = (torch.cat([each, each.new_full((length - kept, each.shape[1]), 9)]) for each in (qkvz, ba))
        layer = (qkvz, ba, weights, conv_states, states)
        options = {"query_start_loc": ints([0, length]), "has_initial_state": off_ascend.flags([done > 0])}
        options["backend"] = off_ascend.backend
        if kind == "prefill":
            y = gated_delta_fn(*layer, state_indices=lines[:, 0], **options)
        elif kind == "decode":
            y = gated_delta_update(*layer, lines[:, 0], max_query_len=3, **options)
        else:
            counts, accepted = ints([accepted]), kept
            y = gated_delta_update(*layer, lines, max_query_len=COLUMNS, num_accepted_tokens=counts, **options)
        pieces.append(y[:kept])
        done += kept
    line = whole["state_indices"][0]
    require_close_rows("out", torch.cat(pieces), want.out, bound)
    require_close_rows("state", states[lines[0, accepted - 1]].flatten(1), want.states[line].flatten(1), bound)
    assert_same(conv_states[lines[0, 0], :, accepted - 1 : accepted + 2], want.conv_states[line])


def assert_same_bits_alone(case, where):
    batch = case.arguments(where.device, where.backend)
    alone = cloned(batch)
    pieces = [case.run(only_sequence(alone, index)) for index in range(len(case.lengths))]
    assert_same(case.run(batch), torch.cat(pieces))
    for pool in POOLS:
        assert_same(batch[pool], alone[pool])


@settings(max_examples=5)
@given(st.lists(st.integers(0, 3) | st.integers(60, 70), min_size=2, max_size=4))
def test_a_prefill_has_the_same_bits_alone_and_in_a_batch(off_ascend, lengths):
    assert_same_bits_alone(PrefillCase("", lengths, (1, 1, 16, 16), fresh=[1]), off_ascend)


@pytest.mark.parametrize("label", ["ragged", "every option", "checkpoints", "scattered rows", "odd heads in fp32"])
def test_the_scan_for_many_sequences_has_the_bits_of_that_for_few(gpu_kernels, monkeypatch, label):
    """It applies the norm itself, where it has whole heads and aligned rows."""
    (case,) = (case for case in CHECKS if case.label == f"prefill, {label}")
    few = case.arguments(gpu_kernels.device, gpu_kernels.backend)
    many = cloned(few)
    try:
        monkeypatch.setattr("tilestep.recurrent.gated_delta.gpu.launcher._SHORT_BATCH", 0)
        forget_plans()
        want = case.run(few)
        monkeypatch.setattr(DeltaShape, "most_few_sequences", lambda self, target: 0)
        forget_plans()
        assert_same(verified(case, many), want)
    finally:
        forget_plans()
    for pool in POOLS:
        assert_same(many[pool], few[pool])


def test_an_update_has_the_same_bits_alone_and_in_a_batch(where):
    assert_same_bits_alone(UpdateCase("", [3, 1, 0, 2], accepted=[2, 3, 1, 1]), where)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_at_a_real_size_the_bits_are_the_same_in_every_size_class(gpu, dtype):
    assert_same_bits_alone(PrefillCase("", [1, 700, 3, 64, 1, 129] * 4, QWEN, dtype=dtype, fresh=[1, 2]), gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [QWEN, (4, 12, 128, 128), (4, 16, 128, 128)], ids=str)
def test_at_a_real_size_one_request_decodes_as_it_does_among_many(gpu, heads):
    assert_same_bits_alone(UpdateCase("", [1] * 40, heads), gpu)


def test_one_token_has_the_same_bits_through_either_function(off_ascend):
    heads = QWEN if off_ascend.device.type == "cuda" else (2, 4, 16, 32)
    case = UpdateCase("", [1] * 3, heads, fresh=[1], interleaved=True)
    decode = case.arguments(off_ascend.device, off_ascend.backend)
    prefill = {**cloned(decode), "query_start_loc": off_ascend.ints(range(4))}
    assert_same(gated_delta_fn(**prefill), case.run(decode))
    for pool in POOLS:
        assert_same(prefill[pool], decode[pool])


def test_the_order_of_the_rows_and_their_alignment_change_no_bit(off_ascend):
    case = PrefillCase("", [1, 40], QWEN if off_ascend.device.type == "cuda" else (1, 2, 16, 16), other_rows=2)
    scattered = replace(case, margin=1).arguments(off_ascend.device, off_ascend.backend)
    rows = scattered["token_indices"]
    packed = {**cloned(scattered), "qkvz": scattered["qkvz"][rows], "ba": scattered["ba"][rows]}
    assert_same(case.run(scattered)[rows], case.run({**packed, "token_indices": None, "out": None}))
    assert_same(scattered["states"], packed["states"])


def test_one_call_of_each_serves_a_mixed_step_in_vllms_pages(off_ascend):
    """A page holds a line of both pools. Rows 1 and 2 are speculative, and the others are one prompt."""
    case, ints = UpdateCase("", [2, 3], accepted=[2, 1]), off_ascend.ints
    given = case.arguments(off_ascend.device, off_ascend.backend)
    conv_bytes = given["conv_states"].mT.flatten(1).view(torch.uint8)
    pages = torch.cat([conv_bytes, given["states"].flatten(1).view(torch.uint8), conv_bytes], 1)
    conv, state, _ = pages.tensor_split([conv_bytes.shape[1], -conv_bytes.shape[1]], 1)
    layer = {name: given[name] for name in ("qkvz", "ba", "weights", "backend")}
    layer["conv_states"] = conv.view(torch.bfloat16).unflatten(1, (5, -1)).mT
    layer["states"] = state.view(torch.float32).unflatten(1, given["states"].shape[1:])
    layer["out"], lines = given["qkvz"].new_full((5, 32), torch.nan), given["state_indices"]
    drafts = {"state_indices": lines[:1], "query_start_loc": ints([0, 2]), "token_indices": ints([1, 2])}
    drafts.update(max_query_len=3, num_accepted_tokens=ints([2]))
    prompt = {"state_indices": lines[1:, 0], "query_start_loc": ints([0, 3]), "token_indices": ints([0, 3, 4])}
    prefill = PrefillCase("", [3])
    want = case.expected({**layer, **drafts}).out.nan_to_num() + prefill.expected({**layer, **prompt}).out.nan_to_num()
    gated_delta_update(**layer, **drafts)
    require_close_rows("out", gated_delta_fn(**layer, **prompt), want, 0.015)
    assert_same(pages[:, -conv_bytes.shape[1] :], conv_bytes)
