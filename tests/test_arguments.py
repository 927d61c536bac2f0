"""A wrong argument is named, and nothing is written."""

from dataclasses import replace

import pytest
import torch
from helpers import CPU, assert_same, cloned

from tilestep import BackendError, BlockTables, ExpertWeights, compute_slot_mapping, warmup
from tilestep._runtime.plans import forget_plans
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.moe.cases import MoeCase, random_experts

PREFILL = PrefillCase("", [2, 3], 8, lines=[1, 0])
UPDATE = UpdateCase("", [2, 1], 8, form="packed", lines=[1, 0])
MOE = MoeCase("", 3, 16, 8, 4, 2)
INT8 = random_experts(4, 16, 8, "int8", CPU)


class Slots:
    def arguments(self, device, backend=None):
        tensors = {"block_table": [[1, 2], [3, 4]], "query_start_loc": [0, 1, 2], "positions": [0, 5], "out": [7, 7]}
        made = {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in tensors.items()}
        return {**made, "block_size": 4, "backend": backend}

    def run(self, arguments):
        return compute_slot_mapping(**arguments)


SLOTS = Slots()


def ints(*values):
    return torch.tensor(values)


WRONG = [
    (PREFILL, "x", lambda x: x[None], ValueError),
    (PREFILL, "x", lambda x: x.double(), TypeError),
    (PREFILL, "x", lambda x: x.tolist(), TypeError),
    (PREFILL, "x", lambda x: x.to_sparse(), TypeError),
    (PREFILL, "weight", lambda weight: weight.t(), ValueError),
    (PREFILL, "weight", lambda weight: weight.repeat(1, 3), ValueError),
    (PREFILL, "weight", lambda weight: weight.to("meta"), ValueError),
    (PREFILL, "bias", lambda bias: bias[1:], ValueError),
    (PREFILL, "conv_states", lambda state: state[..., :2], ValueError),
    (PREFILL, "conv_states", lambda state: state[:1].expand(3, -1, -1), ValueError),
    (PREFILL, "query_start_loc", lambda starts: starts.float(), TypeError),
    (PREFILL, "query_start_loc", lambda starts: starts[:0], ValueError),
    (PREFILL, "cache_indices", lambda lines: lines[:1], ValueError),
    (PREFILL, "has_initial_state", lambda flags: flags.float(), TypeError),
    (PREFILL, "activation", "relu", ValueError),
    (PREFILL, "pad_slot_id", 1.5, TypeError),
    (PREFILL, "out", torch.zeros(8, 5), TypeError),
    (PREFILL, "backend", "cuda", ValueError),
    (UPDATE, "conv_state", None, TypeError),
    (UPDATE, "max_query_len", -1, ValueError),
    (UPDATE, "num_accepted_tokens", ints(1), ValueError),
    (UPDATE, "conv_state_indices", torch.zeros(2, 0, dtype=torch.int32), ValueError),
    (UPDATE, "x", lambda x: x[..., None], ValueError),
    (SLOTS, "block_table", lambda table: table[0], ValueError),
    (SLOTS, "block_size", 0, ValueError),
    (SLOTS, "block_size", 4.0, TypeError),
    (SLOTS, "kernel_block_size", 3, ValueError),
    (SLOTS, "cp_rank", 1, ValueError),
    (SLOTS, "idx_mapping", ints(0, 1, 0), ValueError),
    (SLOTS, "gather", "fast", ValueError),
    (SLOTS, "out", torch.zeros(2), TypeError),
    (MOE, "x", lambda x: x[:, :8], ValueError),
    (MOE, "weights", INT8.w13, TypeError),
    (MOE, "weights", random_experts(4, 16, 8, "float", CPU, torch.float16), TypeError),
    (MOE, "topk_ids", lambda ids: ids[:2], ValueError),
    (MOE, "topk_ids", lambda ids: ids.repeat(1, 17), ValueError),
    (MOE, "topk_weights", lambda factors: factors[:, :1], ValueError),
    (MOE, "active_mask", ints(1, 1, 1), TypeError),
    (MOE, "expert_map", torch.zeros(4), TypeError),
    (MOE, "shared", INT8, ValueError),
    (MOE, "swiglu_limit", 0, ValueError),
    (MOE, "swiglu_limit", float("nan"), ValueError),
    (MOE, "counts", ints(0, 0), ValueError),
    (MOE, "static_weights", "no", TypeError),
]


@pytest.mark.parametrize(
    ("case", "name", "wrong", "error"), WRONG, ids=[f"{i}-{row[1]}" for i, row in enumerate(WRONG)]
)
def test_a_wrong_argument_is_named_and_nothing_changes(case, name, wrong, error):
    arguments = case.arguments(CPU)
    case.run(arguments)  # A cached plan must not let the wrong call through.
    before = cloned(arguments)
    with pytest.raises(error, match=rf"\b{name}\b"):
        case.run({**arguments, name: wrong(arguments[name]) if callable(wrong) else wrong})
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            assert_same(value, before[key])


def test_speculation_needs_room_in_the_line():
    with pytest.raises(ValueError, match=r"conv_state has 3 columns.*= 4"):
        UPDATE.run(replace(UPDATE, accepted=[1, 1]).arguments(CPU))


def test_a_destination_may_not_overlap_an_input():
    prefill, update, slots = PREFILL.arguments(CPU), UPDATE.arguments(CPU), SLOTS.arguments(CPU)
    rows = update["x"].repeat(2, 1)
    for case, arguments in (
        (PREFILL, {**prefill, "out": prefill["x"]}),
        (UPDATE, {**update, "x": rows[:3], "out": rows[1:4]}),
        (UPDATE, {**update, "x": update["conv_state"][:, :, 0]}),
        (SLOTS, {**slots, "out": slots["positions"]}),
    ):
        with pytest.raises(ValueError, match="overlaps"):
            case.run(arguments)


def test_column_slices_of_one_tensor_do_not_count_as_overlapping(where):
    arguments = PREFILL.arguments(where.device, where.backend)
    expected, wide = PREFILL.expected(arguments), arguments["x"].t().repeat(1, 2)
    PREFILL.compare(arguments, PREFILL.run({**arguments, "x": wide[:, :8].t(), "out": wide[:, 8:].t()}), expected)


@pytest.mark.parametrize(
    ("case", "name", "values"),
    [
        (PREFILL, "cache_indices", [1, 9]),
        (PREFILL, "cache_indices", [1, 1]),
        (PREFILL, "query_start_loc", [0, 4, 3]),
        (PREFILL, "query_start_loc", [0, 2, 6]),
        (UPDATE, "conv_state_indices", [3, 0]),
        (UPDATE, "query_start_loc", [0, 3, 3]),
        (SLOTS, "positions", [0, 8]),
        (SLOTS, "idx_mapping", [0, 2]),
        (SLOTS, "block_table", [[2**30, 0], [0, 0]]),
        (MOE, "topk_ids", [[0, 4]] * 3),
        (MOE, "expert_map", [0, 1, 2, 4]),
    ],
)
def test_wrong_values_raise_on_request(where, monkeypatch, case, name, values):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    arguments = case.arguments(where.device, where.backend)
    case.run(arguments)
    with pytest.raises(ValueError, match="slot fits" if name == "block_table" else name):
        case.run({**arguments, name: where.ints(values)})


def test_value_checks_allow_starts_padded_with_minus_one(where, monkeypatch):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "true")

    def slots(starts):
        batch = where.ints(starts), where.ints([0, 1, 2])
        return compute_slot_mapping(where.ints([[5]] * 3), 16, *batch, backend=where.backend).tolist()

    assert slots([0, 2, -1, -1]) == [80, 81, -1]
    for starts in ([0, -1, 2, -1], [-1, -1, -1, -1], [0, 2, -2, -1]):
        with pytest.raises(ValueError, match="query_start_loc"):
            slots(starts)


@pytest.mark.interpreter
def test_an_interpreter_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.2.0")
    forget_plans()
    with pytest.raises(ValueError, match=r"TRITON_INTERPRET=1 needs plain Triton 3\.6 or later, but 3\.2\.0"):
        MOE.run(MOE.arguments(CPU, "ascend"))


@pytest.mark.parametrize(
    ("banks", "error", "message"),
    [
        ((INT8.w13, INT8.w2), ValueError, "w13_scale is None"),
        ((INT8.w13.float(), INT8.w2.float(), INT8.w13_scale, INT8.w2_scale), ValueError, "w13_scale is given"),
        ((INT8.w13, INT8.w2.mT, INT8.w13_scale, INT8.w2_scale), ValueError, "w2 has shape"),
        ((INT8.w13, INT8.w2.float(), INT8.w13_scale, INT8.w2_scale), TypeError, "w2 has dtype"),
        ((INT8.w13[:, :15], INT8.w2), ValueError, "15 rows"),
        ((list(INT8.w13), list(INT8.w2)[:3]), ValueError, "w2 is a list of 3"),
        (([INT8.w13[0], INT8.w13[1, :8]], INT8.w2), ValueError, r"w13\[1\] has shape"),
        (([], []), ValueError, "number of experts"),
        ((INT8.w13, INT8.w2, INT8.w13_scale, INT8.w2_scale[:, :1]), ValueError, "w2_scale has shape"),
    ],
)
def test_weights_that_do_not_fit_together_are_refused(banks, error, message):
    with pytest.raises(error, match=message):
        ExpertWeights(*banks)


def test_quantize_and_warmup_check_their_arguments():
    with pytest.raises(TypeError, match="w13 has dtype int8"):
        ExpertWeights.quantize(INT8.w13, INT8.w2)
    with pytest.raises(ValueError, match="top_k is 33"):
        warmup(INT8, 33)
    with pytest.raises(ValueError, match="shared has 4 experts"):
        warmup(INT8, 2, shared=INT8)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"block_sizes": 16}, TypeError),
        ({"max_num_reqs": 0}, ValueError),
        ({"max_num_blocks_per_group": [4, 4]}, ValueError),
        ({"kernel_block_sizes": [5]}, ValueError),
        ({"cp_interleave": 3, "cp_size": 2}, ValueError),
        ({"slot_dtype": torch.float32}, TypeError),
        ({"device": "nowhere"}, ValueError),
    ],
)
def test_block_tables_check_their_settings(change, error):
    settings = {"block_sizes": [16], "max_num_reqs": 2, "max_num_batched_tokens": 8, "max_num_blocks_per_group": [4]}
    with pytest.raises(error, match=next(iter(change))):
        BlockTables(**{**settings, "device": "cpu", **change})


@pytest.mark.parametrize("case", [PREFILL, UPDATE, SLOTS, MOE], ids=["prefill", "update", "slots", "moe"])
def test_a_back_end_that_cannot_serve_raises(case, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_plans()
    with pytest.raises(BackendError, match='backend="torch"'):
        case.run(case.arguments(CPU, "triton"))
