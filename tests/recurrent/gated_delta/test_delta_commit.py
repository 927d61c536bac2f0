"""A verify step and `gated_delta_commit` leave what decoding the accepted tokens one by one would."""

import pytest
import torch
from delta_inputs import verified
from helpers import assert_same, captured, cloned, no_sync, spaced

from tilestep import gated_delta_commit, gated_delta_fn, gated_delta_update
from tilestep.harness.families.delta.cases import CommitCase, UpdateCase, require_close_rows
from tilestep.harness.families.delta.tables import QWEN

POOLS = ("conv_states", "states")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def layer_of(arguments):
    return {name: arguments[name] for name in ("weights", *POOLS, "backend")}


@pytest.mark.parametrize(
    ("dtype", "conv_dtype", "state_dtype", "width"),
    [(BF16, BF16, FP32, 4), (BF16, BF16, BF16, 4), (FP16, FP16, FP16, 2), (FP32, BF16, BF16, 4), (FP32, FP32, FP32, 1)],
)
def test_a_verify_step_and_a_commit_have_the_bits_of_single_tokens(where, dtype, conv_dtype, state_dtype, width):
    """Sequence i keeps i + 1 of its four tokens. In the verify step the others are NaN."""
    heads = (2, 4, 128, 128) if where.device.type == "cuda" else (1, 2, 16, 16)
    case = UpdateCase("", [4] * 4, heads, width, dtype, state_dtype, accepted=[1] * 4)
    step = case.arguments(where.device, where.backend)
    step["conv_states"] = step["conv_states"].to(conv_dtype)
    single, lines = cloned(step), step["state_indices"]
    rejected = torch.ones(4, 4, dtype=torch.bool, device=where.device).triu(1).flatten()
    step["qkvz"][rejected] = step["ba"][rejected] = torch.nan
    got, uncommitted = case.run(step).view(4, 4, -1), cloned(step)
    assert (
        gated_delta_commit(**layer_of(step), state_indices=lines, num_accepted_tokens=where.ints([1, 2, 3, 4])) is None
    )
    for token in range(4):
        qkvz, ba = (single[name][5 * token :: 4] for name in ("qkvz", "ba"))
        want = gated_delta_update(qkvz, ba, **layer_of(single), state_indices=lines[token:, 0])
        assert want.isfinite().all()
        assert_same(got[token:, token], want)
    assert_same(step["states"][lines[:, 0]], single["states"][lines[:, 0]])
    assert_same(*(each["conv_states"][lines[:, 0], :, : width - 1] for each in (step, single)))
    others = [line for line in range(len(step["states"])) if line not in lines[:, 0].tolist()]
    for pool in POOLS:
        assert_same(step[pool][others], uncommitted[pool][others])


def test_a_plain_step_of_several_tokens_has_the_bits_of_single_tokens(where):
    case = UpdateCase("", [4], state_dtype=BF16)
    step = case.arguments(where.device, where.backend)
    single = cloned(step)
    tokens = zip(single["qkvz"].split(1), single["ba"].split(1), strict=True)
    want = [gated_delta_update(*token, **layer_of(single), state_indices=step["state_indices"]) for token in tokens]
    assert_same(case.run(step), torch.cat(want))
    assert_same(step["states"], single["states"])


@pytest.mark.parametrize("accepted", [1, 3, 4])
def test_a_prefill_goes_on_from_column_0_after_a_commit(off_ascend, accepted):
    case, ints = UpdateCase("", [12], dtype=FP32, accepted=[1]), off_ascend.ints
    whole = case.arguments(off_ascend.device, off_ascend.backend)
    want, layer, (qkvz, ba), lines = (
        case.expected(whole),
        layer_of(whole),
        (whole["qkvz"], whole["ba"]),
        whole["state_indices"],
    )
    rows = [*range(accepted), *[11] * (4 - accepted)]
    case.run({**whole, "qkvz": qkvz[rows], "ba": ba[rows], "query_start_loc": ints([0, 4])})
    gated_delta_commit(**layer, state_indices=lines, num_accepted_tokens=ints([accepted]))
    rest = {"query_start_loc": ints([0, 12 - accepted]), "has_initial_state": off_ascend.flags([True])}
    got = gated_delta_fn(qkvz[accepted:], ba[accepted:], **layer, state_indices=lines[:, 0], **rest)
    require_close_rows("out", got, want.out[accepted:], 1e-3)


def test_wrong_lines_are_padding(where):
    case = CommitCase("", [2] * 6, accepted=[2] * 6, index_dtype=torch.int64, null_block_id=0)
    arguments = case.arguments(where.device, where.backend)
    lines, before = arguments["state_indices"], cloned(arguments)
    lines[0, 0], lines[1, 1], lines[2, 1], lines[3, 0], lines[4, 1] = 2**32 + 1, 14, -1, 0, 0
    verified(case, arguments)
    for pool in POOLS:
        assert (arguments[pool] != before[pool]).flatten(1).any(1).nonzero().tolist() == [[lines[5, 0].item()]]


@pytest.mark.parametrize(
    "change",
    [
        lambda given: {name: spaced(value) for name, value in given.items() if torch.is_tensor(value)},
        lambda given: {"conv_states": given["conv_states"].contiguous(), "states": given["states"].mT},
        lambda given: {"conv_states": given["conv_states"][..., :4]},
        lambda given: {"state_indices": given["state_indices"][:, 0]},
    ],
    ids=["odd strides", "other orders", "a short conv line", "one line each"],
)
def test_it_takes_any_layout(where, change):
    case = CommitCase("", [4] * 2, accepted=[4, 2])
    arguments = case.arguments(where.device, where.backend)
    verified(case, arguments | change(arguments))


def test_it_takes_a_line_stride_of_2_to_the_30(where):
    case = CommitCase("", [2], state_dtype=BF16, accepted=[2])
    arguments = case.arguments(where.device, where.backend)
    arguments.update({pool: arguments[pool][:3] for pool in POOLS}, state_indices=where.ints([[2, 1]]))
    expected = case.expected(arguments)
    arguments.update({pool: where.far_apart(arguments[pool], 0) for pool in POOLS})
    case.compare(arguments, case.run(arguments), expected)


def test_it_runs_under_torch_compile(where):
    torch.compiler.reset()
    backend = "inductor" if where.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda given: gated_delta_commit(**given), fullgraph=True, backend=backend)
    for case in (CommitCase("", [3] * 2, accepted=[3, 2]), CommitCase("", [3] * 3, accepted=[1, 2, 3])):
        arguments = case.arguments(where.device, where.backend)
        expected = case.expected(arguments)
        compiled(arguments)
        case.compare(arguments, arguments["states"], expected)


@pytest.mark.gpu
def test_it_needs_no_sync_and_a_captured_one_replays_with_new_counts(gpu):
    case = CommitCase("", [4] * 4, QWEN, accepted=[2] * 4)
    fixed = case.arguments(gpu.device)
    graph, result = captured(lambda: case.run(fixed))
    with no_sync():
        case.run(fixed)
    for seed, counts in enumerate(([4, 1, 3, 2], [1, 2, 2, 4]), 1):
        step = case.arguments(gpu.device, seed=seed) | {"num_accepted_tokens": gpu.ints(counts)}
        for name in (*POOLS, "state_indices", "num_accepted_tokens"):
            fixed[name].copy_(step[name])
        expected = case.expected(fixed)
        graph.replay()
        case.compare(fixed, result, expected)
