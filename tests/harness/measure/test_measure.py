"""What is timed, and in which order. No test here depends on a time."""

from itertools import groupby, product

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tilestep.harness.families import FAMILIES
from tilestep.harness.families.conv import cases as conv_cases
from tilestep.harness.measure import bench
from tilestep.harness.measure.timing import wall_times

CPU = torch.device("cpu")
CHANGING = [case for family in FAMILIES.values() for case in family.changing]


@pytest.mark.parametrize("case", CHANGING, ids=lambda case: case.label)
def test_a_changing_case_is_right_when_it_is_cut_short(case):
    shorter, arguments = case.shortened(case.arguments(CPU), 3)
    expected = shorter.expected(arguments)
    shorter.compare(arguments, result := shorter.run(arguments), expected)
    assert all(3 in each.shape and case.tokens not in each.shape for each in tree_leaves(result))


def test_a_new_token_count_is_timed_beside_one_that_was_just_seen(monkeypatch):
    seen, right = [], conv_cases.causal_conv1d_update

    def update(**arguments):
        seen.append(len(arguments["x"]))
        return right(**arguments)

    def time(call, device):
        call()
        return 9.0 if seen.count(seen[-1]) == 1 else 3.0

    monkeypatch.setattr(conv_cases.UpdateCase, "operator", staticmethod(update))
    monkeypatch.setattr(bench, "host_time", time)
    result = bench.measure(bench.Changing(conv_cases.UpdateCase("update", [1] * 40, 8)), CPU)
    assert result.eager == {"tilestep": 9, "same count again": 3} and not result.failures


def test_contenders_take_turns():
    order = []
    wall_times({name: [lambda name=name: order.append(name)] for name in "ab"}, CPU)
    assert "".join(name for name, _ in groupby(order)).startswith("abababab")


@pytest.mark.interpreter
def test_the_limit_reads_every_tensor_of_the_touched_experts_alone():
    from tilestep.harness.families.moe.kernel_roofline import reader

    for bank, expert in product(range(3), range(2)):
        stacks = [torch.zeros(2, words, dtype=torch.int32) for words in (80, 40, 3)]
        stacks[bank][expert, -1] = 0x5EED5EED
        assert (reader(stacks, torch.tensor([1]), 16)().item() != 0) == (expert == 1)
