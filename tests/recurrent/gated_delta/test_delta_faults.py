"""Faults that other delta-rule kernels have had, and the limits of ours."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from delta_inputs import error_of, nearly_equal_keys, set_gates, verified
from helpers import Work, assert_same, captured, cloned, spaced

from tilestep import GatedDeltaWeights, gated_delta_fn
from tilestep.harness.families.delta.cases import PrefillCase, UpdateCase
from tilestep.harness.families.delta.tables import QWEN

SMALL = (1, 1, 16, 16)
POOLS = ("conv_states", "states")
ONE_HEAD = {"heads": (1, 1, 16, 256), "width": 1, "fresh": [0]}


@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        (PrefillCase("prefill of one token", [1], **ONE_HEAD), 1e-6),
        (UpdateCase("decode", [1], **ONE_HEAD), 1e-6),
        (UpdateCase("speculation", [2], accepted=[1], **ONE_HEAD), 1e-6),
        # A chunk rounds each of the 256 values, so their mean is close. A bf16 beta would be off by 1.4e-3.
        (PrefillCase("prefill of a chunk", [2], **ONE_HEAD), 3e-4),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_beta_is_fp32_on_every_path(off_ascend, case, tolerance):
    """The first token's key is the first axis, and a second has no key. So the state's first column is beta v."""
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    set_gates(arguments, 0.5, -1e-9)
    arguments["weights"].conv_weight.fill_(1)
    qkvz = arguments["qkvz"]
    qkvz[:, 16:32], qkvz[0, 16], qkvz[0, 32:288] = 0, 32, torch.linspace(16, 64, 256)
    case.run(arguments)
    column = arguments["states"][arguments["state_indices"].flatten()[0], 0, :, 0]
    assert (column / F.silu(qkvz[0, 32:288].float())).mean().item() == pytest.approx(0.622459, abs=tolerance)


@pytest.mark.parametrize("log_decay", [-28.0, -1e30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_strong_decay_stays_finite(off_ascend, log_decay, dtype):
    case = PrefillCase("", [64], SMALL, dtype=dtype)
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    set_gates(arguments, 0.0, log_decay)
    assert verified(case, arguments).isfinite().all()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_nearly_equal_keys_keep_the_solve_stable(off_ascend, dtype, bound):
    """An output sums up to 64 rounded terms that nearly cancel. The plugin's tests hold this error to vLLM's."""
    case, arguments = nearly_equal_keys(off_ascend, dtype)
    assert error_of(case, arguments, case.run) < bound


@pytest.mark.parametrize("case", [PrefillCase("", [5, 1], SMALL), UpdateCase("", [1], SMALL)], ids=["fn", "update"])
def test_a_state_beyond_fp16_gives_finite_fp16_results(off_ascend, case):
    case = replace(case, dtype=torch.float16)
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    arguments["states"].add_(1).mul_(1e5)
    assert verified(case, arguments).isfinite().all()


def test_an_empty_sequence_keeps_its_states(off_ascend):
    case = PrefillCase("", [128, 0, 128], SMALL, fresh=[1])
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    line = arguments["state_indices"][1]
    for pool in POOLS:
        arguments[pool][line] = 3
    verified(case, arguments)
    assert all((arguments[pool][line] == 3).all() for pool in POOLS)


def _starts_from_zeros(case, where):
    dirty = case.arguments(where.device, where.backend)
    assert all(dirty[pool][dirty["state_indices"]].isnan().all() for pool in POOLS)
    zeroed = {**dirty, **{pool: dirty[pool].nan_to_num() for pool in POOLS}}
    zeroed["has_initial_state"] = ~dirty["has_initial_state"]
    assert_same(case.run(dirty), case.run(zeroed))
    for pool in POOLS:
        assert_same(dirty[pool], zeroed[pool])


def test_a_new_prompt_never_reads_the_last_owners_state(off_ascend):
    _starts_from_zeros(PrefillCase("", [1, 2, 9], SMALL, fresh=[0, 1, 2]), off_ascend)


def test_a_new_decode_never_reads_the_last_owners_state(where):
    _starts_from_zeros(UpdateCase("", [1, 2], SMALL, fresh=[0, 1]), where)


def test_an_accepted_count_is_clamped(where):
    wrong, right = (UpdateCase("", [3] * 4, SMALL, accepted=counts) for counts in ([0, -7, 4, 2**31 - 1], [1, 1, 3, 3]))
    got, want = (case.arguments(where.device, where.backend) for case in (wrong, right))
    assert_same(wrong.run(got), verified(right, want))
    for pool in POOLS:
        assert_same(got[pool], want[pool])


def test_a_step_with_no_draft_starts_from_the_last_accepted_column(where):
    case = UpdateCase("", [3], SMALL, accepted=[3])
    arguments = case.arguments(where.device, where.backend)
    arguments.update(qkvz=arguments["qkvz"][:1], ba=arguments["ba"][:1], query_start_loc=where.ints([0, 1]))
    arguments["states"][arguments["state_indices"][0, :2]] = torch.nan
    assert verified(case, arguments).isfinite().all()


@pytest.mark.parametrize(("first", "second"), [(128, 64), (96, 2)])
def test_a_checkpoint_is_the_state_after_that_many_of_the_sequences_own_tokens(off_ascend, first, second):
    case = PrefillCase("", [130, 200], SMALL, checkpoints=[first, second])
    whole = case.arguments(off_ascend.device, off_ascend.backend)
    cut = {name: torch.cat([whole[name][:first], whole[name][130 : 130 + second]]) for name in ("qkvz", "ba")}
    cut = {**cloned(whole), **cut, "query_start_loc": off_ascend.ints([0, first, first + second])}
    verified(case, whole)
    case.run({**cut, "checkpoint_offsets": None, "checkpoint_indices": None})
    for pool in POOLS:
        assert_same(whole[pool][whole["checkpoint_indices"]], cut[pool][cut["state_indices"]])


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 4), (torch.float32, 8)])
def test_a_checkpoint_may_be_at_any_offset(off_ascend, dtype, width):
    """The offsets lie within the conv's history, on each side of a chunk's end, and at the sequence's end."""
    lengths, offsets = zip((1, 1), (1, 1), (2, 1), (9, 2), (5, 5), (66, 63), (66, 65), (128, 1), (129, 96), strict=True)
    case = PrefillCase("", lengths, SMALL, width, dtype, fresh=[1, 3], checkpoints=offsets)
    case.verify(off_ascend.device, off_ascend.backend)


def test_a_checkpoint_is_not_spoilt_by_a_later_nan(off_ascend):
    case = PrefillCase("", [40], SMALL, checkpoints=[30])
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    arguments["qkvz"][30] = arguments["ba"][30] = torch.nan
    verified(case, arguments)
    assert all(arguments[pool][arguments["checkpoint_indices"]].isfinite().all() for pool in POOLS)


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", [1, 8], ids=["few", "many"])
def test_checkpoints_within_chunks_at_a_real_size(gpu, repeats):
    lengths, offsets = [1200, 1, 130], [1030, 1, 96]
    case = PrefillCase("", lengths + [1, 70] * repeats, (4, 8, 128, 128), checkpoints=offsets + [0, 33] * repeats)
    case.verify(gpu.device)


@pytest.mark.parametrize(
    ("offset", "line"), [(0, 0), (-64, 0), (128, 0), (66, 0), (32, -1), (64, -1), (64, 99), (64, 3)]
)
def test_a_checkpoint_that_is_not_one_stores_nothing(off_ascend, offset, line):
    case = PrefillCase("", [65], SMALL, checkpoints=[offset], null_block_id=3)
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    before, own = cloned(arguments), arguments["state_indices"].item()
    case.run({**arguments, "checkpoint_indices": off_ascend.ints([line])})
    for pool in POOLS:
        assert (arguments[pool] != before[pool]).flatten(1).any(1).nonzero().tolist() == [[own]]


def test_a_nan_stays_in_its_own_sequence(off_ascend):
    case = PrefillCase("", [5, 6, 1, 7], SMALL)
    clean = case.arguments(off_ascend.device, off_ascend.backend)
    dirty = cloned(clean)
    dirty["qkvz"][5:12] = dirty["ba"][5:12] = torch.nan
    got, want = case.run(dirty), case.run(clean)
    want[5:12] = torch.nan
    assert_same(got, want)


def _hides_no_nan(case, where):
    """Sequences 0 to 5 have a NaN in their middle token's q, k, v, z, b and a. Sequence 6 has none."""
    arguments, length = case.arguments(where.device, where.backend), case.lengths[0]
    places = [*(("qkvz", 16 * part + 3) for part in range(4)), ("ba", 0), ("ba", 1)]
    for sequence, (name, column) in enumerate(places):
        arguments[name][sequence * length + length // 2, column] = torch.nan
    want, got = case.expected(arguments), case.run(arguments)
    assert want.out.view(7, -1).isnan().any(1).tolist() == [True] * 6 + [False]
    assert got[want.out.isnan()].isnan().all() and got[-length:].isfinite().all()
    assert all(arguments[pool][getattr(want, pool).isnan()].isnan().all() for pool in POOLS)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_prefill_hides_no_nan(off_ascend, length):
    _hides_no_nan(PrefillCase("", [length] * 7, SMALL), off_ascend)


@pytest.mark.parametrize(
    "case",
    [UpdateCase("", [1] * 7, SMALL), UpdateCase("", [3] * 7, SMALL, state_dtype=torch.bfloat16, accepted=[1] * 7)],
    ids=["decode", "verify"],
)
def test_an_update_hides_no_nan(where, case):
    _hides_no_nan(case, where)


# Each is A_log and a. In fp32, exp(A_log) overflows or underflows, or 1 + exp(a) loses the digits of exp(a).
EXTREME_GATES = [(100, -200), (100, -101), (100, 0), (20, -21), (14, -15), (4, -4.5), (3, -3.9), (-200, 1e30), (-5, 99)]


def _takes_extreme_gates(kind, lengths, where):
    case = kind("", lengths, (1, len(EXTREME_GATES), 16, 16), dtype=torch.float32)
    arguments, (a_log, a) = case.arguments(where.device, where.backend), where.floats(EXTREME_GATES).t()
    arguments["weights"].A_log.copy_(a_log)
    arguments["weights"].dt_bias.zero_()
    arguments["ba"][:, len(a) :] = a
    assert verified(case, arguments).isfinite().all()
    # With no write, a state only decays. For the first head, it stays as it is.
    arguments["ba"][:, : len(a)], line = -200, arguments["state_indices"][0]
    before, want = arguments["states"][line].clone(), case.expected(arguments).states[line]
    case.run(arguments)
    torch.testing.assert_close(arguments["states"][line], want, rtol=1e-4, atol=1e-12)
    assert_same(arguments["states"][line, 0], before[0])


def test_a_prefill_takes_extreme_gates(off_ascend):
    _takes_extreme_gates(PrefillCase, [3, 1], off_ascend)


def test_an_update_takes_extreme_gates(where):
    _takes_extreme_gates(UpdateCase, [1], where)


@pytest.mark.parametrize("starts", [[2, 5, 7], [0, 3, -1], [0, 4, 99], [-3, 4, 9]])
@pytest.mark.parametrize("kind", [PrefillCase, UpdateCase])
def test_wrong_starts_are_padding(off_ascend, kind, starts):
    case = kind("", [4, 5], SMALL)
    arguments = case.arguments(off_ascend.device, off_ascend.backend)
    verified(case, {**arguments, "query_start_loc": off_ascend.ints(starts)})


def test_wrong_lines_and_long_sequences_are_padding(where):
    case = UpdateCase("", [2, 2, 2, 2], SMALL, accepted=[1, 2, 1, 1], index_dtype=torch.int64, spare_tokens=1)
    arguments = case.arguments(where.device, where.backend)
    lines = arguments["state_indices"]
    lines[0, 0], lines[1, 1], lines[2, 1], arguments["query_start_loc"][4] = 2**32 + 1, 99, -5, 9
    assert verified(case, arguments).any(1).tolist() == [False] * 4 + [True] * 2 + [False] * 3


def test_a_row_that_is_out_of_range_is_never_touched(where):
    case = UpdateCase("", [1, 1, 1], SMALL, other_rows=0, index_dtype=torch.int64)
    arguments = case.arguments(where.device, where.backend)
    before, kept, line = cloned(arguments), arguments["token_indices"][1].item(), arguments["state_indices"][1].item()
    arguments["token_indices"][0], arguments["token_indices"][2] = -1, 2**32 + kept
    assert (~case.run(arguments).isnan().any(1)).nonzero().tolist() == [[kept]]
    assert (arguments["states"] != before["states"]).flatten(1).any(1).nonzero().tolist() == [[line]]


def _with_odd_strides(case, where):
    arguments = case.arguments(where.device, where.backend)
    arguments = {name: spaced(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
    *tensors, heads = arguments["weights"]._operands()
    *four, bias = map(spaced, tensors)
    verified(case, {**arguments, "weights": GatedDeltaWeights(*four, conv_bias=bias, **heads._asdict())})


def test_a_prefill_takes_any_strides(off_ascend):
    _with_odd_strides(PrefillCase("", [66, 1], bias=True, checkpoints=[64, 0], other_rows=1), off_ascend)


def test_an_update_takes_any_strides(where):
    _with_odd_strides(UpdateCase("", [2, 1], bias=True, accepted=[2, 1], other_rows=1, fresh=[1]), where)


def _with_far_lines(case, where):
    """The last line starts 2^31 elements in."""
    arguments = case.arguments(where.device, where.backend)
    arguments["state_indices"].fill_(2)
    expected = case.expected(arguments)
    arguments.update({pool: where.far_apart(arguments[pool][:3], 0) for pool in POOLS})
    case.compare(arguments, case.run(arguments), expected)


def test_a_prefill_takes_a_line_stride_of_2_to_the_30(off_ascend):
    _with_far_lines(PrefillCase("", [3], SMALL, state_dtype=torch.bfloat16), off_ascend)


def test_an_update_takes_a_line_stride_of_2_to_the_30(where):
    _with_far_lines(UpdateCase("", [1], SMALL, state_dtype=torch.bfloat16), where)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "length"), [(UpdateCase, 1), (PrefillCase, 2)])
def test_sequences_times_heads_may_pass_65535(gpu, kind, length):
    kind("", [length] * 10923, (6, 6, 16, 16)).verify(gpu.device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [UpdateCase("", [1] * 256), PrefillCase("", [1, 1, 1, 9] * 64)], ids=["update", "with prefills"]
)
def test_value_heads_never_race_for_their_key_heads_conv_state(gpu, case):
    case = replace(case, heads=(2, 8, 128, 128))
    pristine = case.arguments(gpu.device)
    want, arguments, differences = cloned(pristine), cloned(pristine), 0
    result = verified(case, want)
    for _ in range(1000):
        for pool in POOLS:
            arguments[pool].copy_(pristine[pool])
        differences += (case.run(arguments) != result).sum() + sum((arguments[p] != want[p]).sum() for p in POOLS)
    assert differences == 0


@pytest.mark.parametrize("checkpoint", [192, 1000, 1024, 1088, 1100, 1152])
def test_a_long_prompt_stores_a_checkpoint_wherever_the_scan_reports(gpu_kernels, checkpoint):
    """The scan reports after 1,024 tokens and at the end."""
    PrefillCase("", [1152], SMALL, checkpoints=[checkpoint]).verify(gpu_kernels.device, gpu_kernels.backend)


@pytest.mark.gpu
def test_the_norm_never_overtakes_the_scan(gpu):
    case = PrefillCase("", [5000, 1100], QWEN, fresh=[0, 1], spare_tokens=70)
    arguments = case.arguments(gpu.device)
    want = verified(case, arguments)
    graph, result = captured(lambda: case.run(arguments))
    differences = 0
    for _ in range(300):
        graph.replay()
        differences += (result != want).sum() + (case.run(arguments) != want).sum()
    assert differences == 0


@pytest.mark.gpu
def test_a_captured_prefill_replays_with_new_lengths(gpu):
    case = PrefillCase("", [100, 100, 100, 100], (2, 4, 128, 128), checkpoints=[0] * 4)
    fixed = case.arguments(gpu.device)
    graph, result = captured(lambda: case.run(fixed))
    for lengths in ([1, 0, 398, 1], [130, 1, 200, 3], [0, 0, 0, 0]):
        step = replace(case, lengths=lengths, spare_tokens=400 - sum(lengths), checkpoints=[64, 1, 150, 0], fresh=[2])
        arguments = step.arguments(gpu.device)
        for name in [name for name, value in fixed.items() if torch.is_tensor(value)]:
            fixed[name].copy_(arguments[name])
        expected = step.expected(fixed)
        graph.replay()
        step.compare(fixed, result, expected)


@pytest.mark.gpu
def test_a_prompt_of_65536_tokens_is_right(gpu):
    PrefillCase("", [65536], (2, 4, *QWEN[2:])).verify(gpu.device)


def test_the_torch_back_end_works_in_proportion_and_keeps_no_state_for_each_chunk():
    def work(tokens):
        arguments = PrefillCase("", [tokens], SMALL).arguments(torch.device("cpu"), "torch")
        out = arguments["qkvz"].new_empty(tokens, 16)
        with Work() as counted:
            gated_delta_fn(**arguments, out=out)
        return counted

    short, long = work(128), work(1280)
    assert long.total <= 10 * short.total and long.largest == short.largest
