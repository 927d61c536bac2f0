"""What an engine relies on: torch.compile, threads and streams, no host sync, and no compilation while serving."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import assert_same, cloned, no_sync, run_python

from tilestep import ExpertWeights, Router, compute_slot_mapping, route
from tilestep.harness.families import CHECKS
from tilestep.harness.families.block.cases import BlockCase, RouteCase, Routing
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.delta import cases as delta
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.slots.cases import SlotCase, StepCase

MOE = MoeCase("moe", 5, 64, 32, 4, 2, ragged=True, shared=16, swiglu_limit=2.0)
FUNCTIONS = [
    PrefillCase("prefill", [3, 9], 16),
    UpdateCase("update", [2, 1], 16, form="packed", accepted=[2, 1], spare_columns=1),
    delta.PrefillCase("delta prefill", [3, 1], checkpoints=[0, 0], interleaved=True),
    delta.UpdateCase("delta update", [2, 1], accepted=[2, 1], other_rows=1),
    MOE,
    BlockCase("block", 3, 64, 32, 4, 2, ragged=True, shared=16, shared_weighted=True),
    RouteCase("route", 3, 32, 12, 2, Routing("sigmoid", False, True, True, (3, 2), 2.5), ragged=True),
    LinearCase("norm_linear", 3, 64, [(48, "fp8_block 32 32"), (8, "float")], biased=True),
    LinearCase("add_rms_norm", 3, 64, added=False),
    replace(MOE, label="moe with lists", listed=True),
]


def resized(case):
    return (
        replace(case, tokens=7)
        if isinstance(case, MoeCase | RouteCase | LinearCase)
        else replace(case, lengths=[1, 2] if isinstance(case, UpdateCase | delta.UpdateCase) else [8, 7])
    )


def skip_unless_served(case, where):
    if where.backend == "ascend" and not case.runs_on_ascend:
        pytest.skip("Ascend does not serve it")


@pytest.fixture
def compile_whole(where):
    torch.compiler.reset()
    # Inductor's CPU back end needs a C++ compiler, and adds nothing to what these tests show.
    backend = "inductor" if where.device.type == "cuda" else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("case", FUNCTIONS, ids=lambda case: case.label)
def test_it_runs_under_torch_compile(where, compile_whole, case):
    skip_unless_served(case, where)
    compiled = compile_whole(lambda arguments: case.run(arguments))
    for variant in (case, resized(case)):
        arguments = variant.arguments(where.device, where.backend)
        expected = variant.expected(arguments)
        variant.compare(arguments, compiled(arguments), expected)


@pytest.mark.parametrize("case", [*FUNCTIONS, SlotCase("block tables", [2, 1])], ids=lambda case: case.label)
def test_it_runs_while_another_thread_compiles(case):
    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(case.verify, torch.device("cpu"), "torch").result()
        return graph

    torch.compiler.reset()
    assert torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)(torch.zeros(())) == 1


def test_an_update_in_place_runs_under_torch_compile(where, compile_whole):
    case = UpdateCase("", [1, 1], 16)
    arguments = case.arguments(where.device, where.backend)
    expected = case.expected(arguments)
    compile_whole(lambda given: case.run({**given, "out": given["x"]}))(arguments)
    case.compare(arguments, arguments["x"], expected)


def test_stacked_weights_may_be_wrapped_inside_a_compiled_function():
    case = replace(MOE, format="float")
    arguments = case.arguments(torch.device("cpu"))

    def wrap_and_run(w13, w2):
        return case.run({**arguments, "weights": ExpertWeights(w13, w2)})

    compiled = torch.compile(wrap_and_run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(arguments["weights"].w13, arguments["weights"].w2), case.run(arguments))


def test_a_router_may_be_wrapped_inside_a_compiled_function():
    def wrap_and_route(x, weight):
        return route(x, Router(weight, 2, scoring="sigmoid", num_groups=2, scale=2.5))

    compiled = torch.compile(wrap_and_route, fullgraph=True, dynamic=True, backend="aot_eager")
    x, weight = torch.randn(11, 16, generator=torch.Generator().manual_seed(0)).split([5, 6])
    assert_same(compiled(x, weight), wrap_and_route(x, weight))


def test_slots_run_under_torch_compile(where, compile_whole):
    compiled = compile_whole(lambda *batch: compute_slot_mapping(batch[0], 16, *batch[1:], backend=where.backend))
    for count in (2, 3):
        got = compiled(where.ints([[5]]), where.ints([0, count]), where.ints(range(count)))
        assert got.tolist() == [80, 81, 82][:count]


@pytest.mark.parametrize("case", FUNCTIONS[:6], ids=lambda case: case.label)
def test_threads_may_call_at_once_on_their_own_streams(where, case):
    skip_unless_served(case, where)
    on_gpu = where.device.type == "cuda"
    inputs = [case.arguments(where.device, where.backend, seed) for seed in range(4)]
    wanted = [case.run(cloned(arguments)) for arguments in inputs]
    if on_gpu:
        torch.cuda.synchronize()

    def serve(arguments):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            return [case.run(cloned(arguments)).cpu() for _ in range(50 if on_gpu else 1)]

    with ThreadPoolExecutor(4) as pool:
        for results, want in zip(pool.map(serve, inputs), wanted, strict=True):
            for result in results:
                assert_same(result, want.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CHECKS[::3], StepCase("step", [1] * 40, (16, 16))], ids=lambda case: case.label)
def test_no_call_syncs(gpu, case):
    arguments = case.arguments(gpu.device)
    expected = case.expected(arguments)
    with no_sync():
        result = case.run(arguments)
    case.compare(arguments, result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["conv", "slots", "moe", "block", "delta", "linear"])
def test_nothing_compiles_after_warm_up(gpu, family):
    from serving import compiled_while_serving

    assert compiled_while_serving(family, gpu.device) == []


@pytest.mark.gpu
def test_random_steps_need_no_new_plan(gpu):
    from serving import plans_over_random_steps

    warm, later = plans_over_random_steps(gpu.device)
    assert later == warm


def test_importing_touches_no_device_and_no_triton():
    code = "import sys, torch, tilestep; assert 'triton' not in sys.modules and not torch.cuda.is_initialized()"
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
