"""A plan serves every call that would have given the same plan, and no other."""

import gc
import weakref
from random import Random
from typing import NamedTuple

import pytest
import torch
from helpers import CPU, assert_same

from tilestep._core.sizes import at_least, at_most, exact
from tilestep._runtime.operator import Operator
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import INTERPRETER
from tilestep.harness.families import FAMILIES


class Call(NamedTuple):
    x: torch.Tensor
    scale: object = 1
    low: torch.Tensor | None = None
    high: torch.Tensor | None = None


def toy(decide, **options):
    """An operator whose plan is what `decide` makes of the call. Returns it, the plans made, and the plans run."""
    made, run = [], []

    def plan(call):
        made.append(decision := decide(call))
        return lambda call: run.append(decision)

    return Operator(Call, plan=plan, varying=("x", "low", "high"), **options), made, run


def test_a_plan_is_made_for_each_branch_and_serves_only_that_branch():
    def decide(call):
        rows, columns = call.x.shape
        if rows <= 4:
            return "few"
        return (rows - 1).bit_length() if columns % 2 else "even"

    (operator, made, run), random = toy(decide), Random(0)
    calls = [Call(torch.empty(random.randint(1, 64), random.randint(1, 9))) for _ in range(500)]
    for call in calls:
        operator(call)
    assert run == [decide(call) for call in calls]
    assert set(made) == {"few", "even", 3, 4, 5, 6} and len(made) <= 16


def test_arithmetic_makes_no_new_plan():
    operator, made, _ = toy(lambda call: at_most(at_least(-(-call.x.shape[0] // 4) * 3, 2), 9))
    for rows in range(40):
        operator(Call(torch.empty(rows)))
    assert len(made) == 1


def test_a_size_cannot_slip_into_a_plan():
    with pytest.raises(RuntimeError, match="changes from call to call"):
        toy(lambda call: range(call.x.shape[0]))[0](Call(torch.empty(3)))
    operator, _, run = toy(lambda call: exact(call.x.shape[0]))
    for rows in (3, 4, 3):
        operator(Call(torch.empty(rows)))
    assert run == [3, 4, 3]


def test_equal_options_of_different_types_are_planned_apart():
    operator, made, _ = toy(lambda call: call.scale)
    for scale in (1, True, 1.0, 1):
        operator(Call(torch.empty(1), scale))
    assert list(map(type, made)) == [int, bool, float]


def test_a_check_that_passed_once_still_refuses_a_later_call():
    def check(call):
        if call.x.shape[0] != call.low.shape[0]:
            raise ValueError(f"low has {call.low.shape[0]} rows")

    operator, _, run = toy(lambda call: None, check=check)
    operator(Call(torch.empty(2), low=torch.empty(2)))
    with pytest.raises(ValueError, match="low has 5 rows"):
        operator(Call(torch.empty(2), low=torch.empty(5)))
    assert len(run) == 1


def test_an_operator_may_have_several_outputs():
    def split(call):
        torch.clamp(call.x, max=0, out=call.low)
        torch.clamp(call.x, min=0, out=call.high)

    outputs = dict.fromkeys(("low", "high"), lambda call: torch.empty_like(call.x))
    operator = Operator(Call, plan=lambda call: split, varying=("x", *outputs), outputs=outputs, mutated=outputs)
    x, mine = torch.tensor([-1.0, 2.0]), torch.empty(2)
    low, high = operator(Call(x, high=mine))
    assert (low.tolist(), mine.tolist()) == ([-1, 0], [0, 2]) and high is mine
    with pytest.raises(ValueError, match=r"high overlaps low|low overlaps high"):
        operator(Call(x, low=mine, high=mine))


@pytest.mark.parametrize(
    "case", [max(family.checks, key=lambda case: case.runs_on_ascend) for family in FAMILIES.values()], ids=FAMILIES
)
def test_a_plan_holds_no_tensor(where, case):
    if where.backend == "ascend" and not case.runs_on_ascend:
        pytest.skip("Ascend does not serve it")
    arguments = case.arguments(where.device, where.backend)
    case.run(arguments)
    given = [weakref.ref(value) for value in arguments.values() if torch.is_tensor(value)]
    del arguments
    gc.collect()
    assert given and all(tensor() is None for tensor in given)


def test_scratch_regions_do_not_overlap():
    pipeline = Pipeline(INTERPRETER, CPU)
    regions = [pipeline.scratch(dtype, count) for dtype, count in ((torch.int8, 0), (torch.int64, 17), (torch.int8, 1))]
    assert_same([region.offset for region in regions], [0, 128, 384])
