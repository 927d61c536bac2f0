"""The conv, delta-rule and slot kernels as Ascend's adapter rewrites them, run on the CPU and held to the oracle."""

from dataclasses import replace

import pytest
import torch
import triton
from conftest import CHIPS
from executor import Executable, OutOfBounds, between_guards
from test_findings import program_with
from toolchain import to_linalg

from tilestep import compute_slot_mapping
from tilestep._runtime.compiler import compile_launch
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import assume
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.slots import oracle
from tilestep.harness.families.slots.cases import SlotCase, StepCase

pytestmark = [pytest.mark.executed, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
CPU = torch.device("cpu")
NPU = replace(CHIPS["A2"], cores=3, index=0)
CASES = [
    *FAMILIES["conv"].checks,
    PrefillCase("prefill, real width", [70, 1, 33], 2048, margin=512),
    UpdateCase("update, real width", [1] * 3, 2048),
    *(case for case in FAMILIES["delta"].checks if case.runs_on_ascend),
    *(case for case in FAMILIES["slots"].checks if case.gather == "windowed"),
    SlotCase("large tiles", [3000, 1, 500], (16, 3)),
    StepCase("decode step", [1] * 9, (16, 48), (16, 12)),
]


@pytest.fixture(autouse=True)
def executing(monkeypatch):
    build = Pipeline.build

    def guarded(pipeline):
        program = build(pipeline)
        for launch in pipeline.launches:
            compile_launch(launch, pipeline.target).prepare()

        def run(values, sizes, addresses):
            def on_copies(*copies):
                program(copies, sizes, [copy.data_ptr() if hasattr(copy, "data_ptr") else 0 for copy in copies])

            between_guards(on_copies, values)

        return run

    monkeypatch.setattr(triton, "compile", lambda *given, **named: Executable(to_linalg(*given, **named)))
    monkeypatch.setattr(Pipeline, "build", guarded)
    with assume(NPU):
        yield


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_case_matches_the_oracle(case):
    case.verify(CPU, "ascend")


def test_an_update_works_in_place():
    case = UpdateCase("", [5, 1, 7], 72, form="packed", accepted=[2, 1, 3], spare_columns=6)
    arguments = case.arguments(CPU, "ascend")
    expected = case.expected(arguments)
    case.compare(arguments, case.run({**arguments, "out": arguments["x"]}), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("block", "cp"), [(48000, (1, 0, 1)), (3 * 2**20 + 3, (3, 1, 3))])
@pytest.mark.parametrize("largest", [2**31 - 1, 2**33])
def test_slots_are_exact_where_fp32_division_is_not(block, cp, largest, dtype):
    random = torch.Generator().manual_seed(0)
    edges = torch.randint(1, largest // block, (100,), generator=random) * block
    positions = torch.cat([edges - 1, edges, torch.tensor([largest, -1, 0])])
    table = torch.randint(0, 2**31 // block + 2, (1, largest // block + 1), generator=random, dtype=torch.int32)
    starts, sharding = [0, len(positions)], dict(zip(("cp_size", "cp_rank", "cp_interleave"), cp, strict=True))
    out = torch.empty(len(positions), dtype=dtype)
    compute_slot_mapping(table, block, torch.tensor(starts), positions, **sharding, out=out, backend="ascend")
    most = torch.iinfo(dtype).max
    assert out.tolist() == oracle.slots(
        table.tolist(), block, starts, positions.tolist(), len(out), [0], block, cp, most
    )


@pytest.mark.parametrize(("fault", "caught"), [("none", False), ("reversed mask", True), ("scalar mask", True)])
def test_the_guard_pages_catch_a_dropped_mask(fault, caught):
    program = program_with(fault, NPU)
    source, target = torch.arange(40.0), torch.zeros(40)
    if caught:
        with pytest.raises(OutOfBounds):
            program(source, target)
    else:
        program(source, target)
        assert torch.equal(target, source)
