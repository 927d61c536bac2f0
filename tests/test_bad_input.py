"""Seeded rubbish for every argument. A call is refused by name or matches the oracle, and touches nothing else."""

import re
from collections import Counter
from random import Random

import pytest
import torch
from helpers import CPU, assert_same, cloned

from tilestep import (
    BlockTables,
    CommMethod,
    ExpertParallelMoE,
    ExpertWeights,
    compute_slot_mapping,
    dispatch_gmm_combine_decode,
    load_tuned,
    select_comm_method,
    warmup,
)
from tilestep.harness.cases import require_close
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.moe.cases import MoeCase, random_experts
from tilestep.harness.families.slots import oracle

ROUNDS = 40
DTYPES = (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64, torch.complex64)
OBJECTS = (None, True, -1, 0, 1, 3, 2**31, 2**70, 1.5, float("nan"), "", "silu", b"1", [], [1], [[1]], {}, object())
WILD = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 5, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**63 - 1)
GUARD, GUARD_VALUE = 64, 1


class Slots:
    label = "slots"

    def arguments(self, device, backend=None):
        given = {
            "block_table": [[1, 2, 9], [3, 4, 7]],
            "query_start_loc": [0, 1, 3],
            "positions": [0, 5, 9],
            "idx_mapping": [1, 0],
            "out": [7] * 4,
        }
        tensors = {name: torch.tensor(values, device=device) for name, values in given.items()}
        sizes = {"block_size": 4, "kernel_block_size": 2, "cp_size": 2, "cp_rank": 0, "cp_interleave": 2}
        return {**tensors, **sizes, "gather": None, "backend": backend}

    def run(self, arguments):
        return compute_slot_mapping(**arguments)

    def expected(self, given):
        table, starts, positions = (given[name].tolist() for name in ("block_table", "query_start_loc", "positions"))
        out = given["positions"].long() if given["out"] is None else given["out"]
        requests = None if given["idx_mapping"] is None else given["idx_mapping"].tolist()
        cp, largest = (given["cp_size"], given["cp_rank"], given["cp_interleave"]), torch.iinfo(out.dtype).max
        sizes = (given["kernel_block_size"], cp, largest)
        return torch.tensor(oracle.slots(table, given["block_size"], starts, positions, len(out), requests, *sizes))

    def compare(self, arguments, result, expected):
        require_close("slots", result, expected)


OPERATORS = [
    PrefillCase("prefill", [2, 3], 8, lines=[1, 0], index_dtype=torch.int64),
    UpdateCase("update", [1, 1], 8, lines=[1, 0], index_dtype=torch.int64),
    UpdateCase("packed update", [2, 1], 8, form="packed", accepted=[2, 1], spare_columns=1, index_dtype=torch.int64),
    Slots(),
    MoeCase("moe", 3, 16, 8, 4, 2, ranks=2, shared=8, swiglu_limit=2.0, index_dtype=torch.int64),
]
each_operator = pytest.mark.parametrize("case", OPERATORS, ids=lambda case: case.label)


def spoil(random, value):
    """Another shape, dtype, device or kind of thing."""
    if not torch.is_tensor(value) or random.random() < 0.25:
        return random.choice([*OBJECTS, torch.ones(2)])
    axis = random.randrange(value.dim())
    return random.choice(
        [
            lambda: value.unsqueeze(axis),
            lambda: value.select(axis, 0),
            lambda: value.narrow(axis, 0, random.randrange(value.shape[axis])),
            lambda: torch.cat([value, value.narrow(axis, 0, 1)], axis),
            lambda: value.to(random.choice(DTYPES)),
            lambda: value.to("meta"),
            lambda: value.to_sparse(),
            lambda: value.double().numpy(),
        ]
    )()


def require_named(error, names):
    assert any(re.search(rf"\b{name}\b", str(error)) for name in names), f"{error!r} names none of {names}"


def require_unchanged(arguments, before):
    for name, value in arguments.items():
        if torch.is_tensor(value):
            assert_same(value, before[name])


def has_padding_rule(arguments):
    """Starts that decrease, and two sequences on one line, are the values that have none."""
    starts, lines = (arguments.get(name) for name in ("query_start_loc", "cache_indices"))
    lines = arguments.get("conv_state_indices") if lines is None else lines
    live = [] if lines is None else [line for line in lines.reshape(len(lines), -1)[:, 0].tolist() if line >= 0]
    return len(set(live)) == len(live) and (
        starts is None or bool((starts[1:] >= starts[:-1]).all() & (starts[0] >= 0))
    )


@each_operator
def test_a_spoilt_argument_is_refused_by_name_or_served_rightly(case):
    random, outcomes = Random(0), Counter()
    for name in sorted(case.arguments(CPU)) * ROUNDS:
        arguments = case.arguments(CPU)
        spoilt = {**arguments, name: spoil(random, arguments[name])}
        before, pristine = cloned(arguments), cloned(spoilt)
        try:
            result = case.run(spoilt)
        except (TypeError, ValueError) as error:
            require_named(error, arguments)  # Of two that disagree, either may be named.
            require_unchanged(arguments, before)
            outcomes["refused"] += 1
        else:
            if has_padding_rule(spoilt):
                case.compare(spoilt, result, case.expected(pristine))
                outcomes["served"] += 1
    assert outcomes["refused"] > outcomes["served"] > 0


def between_guards(tensor):
    """The same values and layout, in the middle of a larger buffer."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    room = tensor.new_full((span + 2 * GUARD,), GUARD_VALUE)
    return room.as_strided(tensor.shape, tensor.stride(), GUARD).copy_(tensor), room


@each_operator
def test_wild_index_values_are_padding_and_stay_within_the_tensors(where, case):
    random, judged = Random(0), 0
    for _ in range(8):
        arguments, rooms = case.arguments(where.device, where.backend), []
        indices = [name for name, value in arguments.items() if torch.is_tensor(value) and value.dtype == torch.int64]
        for name in random.sample(indices, min(2, len(indices))):
            arguments[name].view(-1)[random.randrange(arguments[name].numel())] = random.choice(WILD)
        for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
            arguments[name], room = between_guards(arguments[name])
            rooms.append(room)
        expected = case.expected(arguments) if has_padding_rule(arguments) else None
        result = case.run(arguments)
        assert all((room[:GUARD] == GUARD_VALUE).all() and (room[-GUARD:] == GUARD_VALUE).all() for room in rooms)
        if expected is not None:
            case.compare(arguments, result, expected)
            judged += 1
    assert judged


@each_operator
def test_a_destination_anywhere_inside_another_argument_is_refused(case):
    random, like = Random(0), case.run(case.arguments(CPU))
    for name in [name for name, value in case.arguments(CPU).items() if torch.is_tensor(value) and name != "out"] * 4:
        arguments = case.arguments(CPU)
        value, memory = arguments[name], torch.zeros(4096, dtype=torch.uint8)
        arguments[name] = memory[2048 : 2048 + value.nbytes].view(value.dtype).view(value.shape).copy_(value)
        # Never the very same view, which some operators take as working in place.
        first = 2048 - like.itemsize * random.randrange(1, like.numel())
        arguments["out"] = memory[first : first + like.nbytes].view(like.dtype).view(like.shape)
        before = cloned(arguments)
        with pytest.raises(ValueError, match=rf"out overlaps {name}|{name} overlaps out"):
            case.run(arguments)
        require_unchanged(arguments, before)


INT8 = random_experts(4, 16, 8, "int8", CPU)
BATCH = {"x": torch.ones(3, 16), "topk_ids": torch.ones(3, 2, dtype=torch.int64), "topk_weights": torch.ones(3, 2)}
TABLES = {"block_sizes": [4], "max_num_reqs": 2, "max_num_batched_tokens": 8, "max_num_blocks_per_group": [3]}
STEP = {"idx_mapping": torch.tensor([0]), "query_start_loc": torch.tensor([0, 2]), "positions": torch.tensor([0, 1])}
LAYER = {"weights": INT8, "num_experts": 4, "top_k": 2}


def method_of_tables(name):
    return lambda **arguments: getattr(BlockTables(**TABLES, device="cpu"), name)(**arguments)


def call_layer(method):
    return lambda **arguments: ExpertParallelMoE(**LAYER, method=method, max_decode_tokens=4)(**arguments)


OTHERS = {
    "ExpertWeights": (ExpertWeights, {name: getattr(INT8, name) for name in ("w13", "w2", "w13_scale", "w2_scale")}),
    "quantize": (ExpertWeights.quantize, {"w13": INT8.w13.float(), "w2": INT8.w2.float()}),
    "quantize with options": (
        ExpertWeights.quantize,
        {"w13": INT8.w13.float(), "w2": INT8.w2.float(), "format": "int4", "group_size": 16, "symmetric": False}
        | {"block_shape": [32, 32], "w13_bias": INT8.w13_scale, "w2_bias": INT8.w2_scale}
        | {"gated": True, "interleaved": False},
    ),
    "from_checkpoint": (
        lambda quantization_config, **tensors: ExpertWeights.from_checkpoint(tensors, quantization_config),
        {"gate_up_proj": INT8.w13.float(), "down_proj": INT8.w2.float(), "quantization_config": None},
    ),
    "warmup": (
        warmup,
        {"weights": INT8, "top_k": 2, "dtype": None, "max_tokens": 4, "expert_map": torch.arange(4), "shared": None},
    ),
    "BlockTables": (
        BlockTables,
        {**TABLES, "device": "cpu", "kernel_block_sizes": [2], "cp_size": 2, "cp_rank": 0, "cp_interleave": 1}
        | dict.fromkeys(("slot_mapping_enabled", "dcp_sharded", "gather", "backend"))
        | {"slot_dtype": torch.int32},
    ),
    "append_block_ids": (
        method_of_tables("append_block_ids"),
        {"req_index": 0, "new_block_ids": [[1]], "overwrite": True},
    ),
    "gather_block_tables": (
        method_of_tables("gather_block_tables"),
        {"idx_mapping": torch.tensor([0]), "num_reqs_padded": 2},
    ),
    "compute_slot_mappings": (
        method_of_tables("compute_slot_mappings"),
        {**STEP, "num_tokens_padded": 4, "out": torch.zeros(1, 8, dtype=torch.int32)},
    ),
    "get_dummy_block_tables": (method_of_tables("get_dummy_block_tables"), {"num_reqs": 1}),
    "get_dummy_slot_mappings": (method_of_tables("get_dummy_slot_mappings"), {"num_tokens": 1}),
    "ExpertParallelMoE": (
        ExpertParallelMoE,
        {**LAYER, "max_decode_tokens": 4, "shared_expert_ranks": 0, "timeout": 1.0}
        | dict.fromkeys(("group", "shared", "swiglu_limit", "method", "fused_mode", "backend")),
    ),
    **{
        method.name: (
            call_layer(method),
            {**BATCH, "active_mask": torch.ones(3, dtype=torch.bool), "log2phy": torch.arange(4), "max_rank_tokens": 3},
        )
        for method in CommMethod
    },
    "select_comm_method": (
        select_comm_method,
        {
            "num_tokens": 1,
            "ep_size": 2,
            "capacity": 4,
            "quantized": True,
            "fused_mode": 1,
            "peer_memory": True,
            "chip": None,
        },
    ),
    "dispatch_gmm_combine_decode": (
        dispatch_gmm_combine_decode,
        {"x": BATCH["x"], "expert_ids": BATCH["topk_ids"], "expert_scales": BATCH["topk_weights"]}
        | {"gmm1_permuted_weight": INT8.w13.mT, "gmm1_permuted_weight_scale": INT8.w13_scale}
        | {
            "gmm2_weight": INT8.w2.mT,
            "gmm2_weight_scale": INT8.w2_scale,
            "x_active_mask": torch.ones(3, dtype=torch.bool),
        }
        | {"group_ep": None, "ep_rank_size": 1, "ep_rank_id": 0, "moe_expert_num": 4, "shared_expert_rank_num": 0},
    ),
    "load_tuned": (load_tuned, {"path": None}),
}


@pytest.mark.parametrize("entry", OTHERS)
def test_the_other_entry_points_refuse_by_name(entry):
    (function, arguments), random, refused = OTHERS[entry], Random(0), 0
    function(**arguments)
    for name in sorted(arguments) * ROUNDS:
        spoilt = spoil(random, arguments[name])
        try:
            function(**{**arguments, name: spoilt})
        except (TypeError, ValueError) as error:
            require_named(error, [*arguments, "cannot read"])
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("case", "name", "shape"),
    [
        (OPERATORS[0], "x", (8, 2**30 + 1)),
        (OPERATORS[0], "query_start_loc", (2**30 + 1,)),
        (OPERATORS[3], "block_table", (2, 2**30 + 1)),
        (OPERATORS[3], "out", (2**30 + 1,)),
        (OPERATORS[4], "topk_ids", (3, 33)),
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(case, name, shape):
    arguments = case.arguments(CPU)
    with pytest.raises(ValueError, match=rf"is {max(shape)}; expected"):
        case.run({**arguments, name: arguments[name].new_zeros(()).expand(shape)})
