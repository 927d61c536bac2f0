"""Launch chaining (PDL): the pipeline's check, and the declarations that it relies on."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import CPU

from tilestep import CommMethod
from tilestep._runtime.launch import Early, Launch, Pointer, Wait
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import INTERPRETER, Target, assume
from tilestep.harness.families import CHECKS
from tilestep.harness.families.block.cases import BlockCase
from tilestep.harness.families.delta.cases import PrefillCase, UpdateCase
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.moe.cases import MoeCase, OneRankCase

NONE, BEFORE_TRIGGER, AFTER_TRIGGER = Wait
TOO_EARLY = "reader would read, before it waits"
H100 = Target("H100", "cuda", 90, 132, 232448)
ONE_RANK = [OneRankCase(how.name, 3, 64, 32, 4, 2, method=how) for how in (CommMethod.FUSED_MC2, CommMethod.MC2)]


def launch(wait, **early):
    return Launch(SimpleNamespace(__name__="reader"), (1,), {}, wait=wait, early=Early(**early))


def tensor(operand=0):
    return Pointer(operand, torch.int32)


def pipeline_of(*launches, static_weights=False):
    pipeline = Pipeline(INTERPRETER, CPU, static_weights)
    for each in launches:
        pipeline.add(each)
    return pipeline


@pytest.mark.parametrize("reader", [BEFORE_TRIGGER, AFTER_TRIGGER])
@pytest.mark.parametrize(
    ("between", "allowed"),
    [
        ([], False),
        ([AFTER_TRIGGER], False),
        ([BEFORE_TRIGGER], True),
        ([NONE], True),
        ([BEFORE_TRIGGER, AFTER_TRIGGER], True),
    ],
)
@pytest.mark.parametrize("source", ["the caller's tensor", "a tensor of ours", "scratch"])
def test_an_input_may_be_read_early_only_once_a_launch_has_seen_its_writer_end(source, between, allowed, reader):
    pipeline = pipeline_of(static_weights=True)
    region = pipeline.scratch(torch.int32, 8) if source == "scratch" else tensor()
    if source != "the caller's tensor":
        pipeline.add(launch(BEFORE_TRIGGER), writes=[region if source == "scratch" else tensor()])
    for wait in between:
        pipeline.add(launch(wait))
    last = launch(reader, inputs=(None, (region, 3)))
    if allowed:
        pipeline.add(last)
        assert pipeline.launches[-1] is last
    else:
        with pytest.raises(RuntimeError, match=TOO_EARLY):
            pipeline.add(last)


def test_the_last_writer_counts_and_scratch_needs_one():
    pipeline = pipeline_of(launch(BEFORE_TRIGGER), launch(BEFORE_TRIGGER))
    region = pipeline.scratch(torch.int32, 8)
    with pytest.raises(RuntimeError, match=TOO_EARLY):
        pipeline.add(launch(AFTER_TRIGGER, inputs=region))
    for _ in range(2):
        pipeline.add(launch(BEFORE_TRIGGER), writes=[region])
    with pytest.raises(RuntimeError, match=TOO_EARLY):
        pipeline.add(launch(AFTER_TRIGGER, inputs=region))


@pytest.mark.parametrize("before", [[], [AFTER_TRIGGER], [BEFORE_TRIGGER, BEFORE_TRIGGER]])
def test_a_call_that_reads_weights_early_starts_with_a_plain_launch_unless_they_are_static(before):
    launches, waits = [*map(launch, before), launch(BEFORE_TRIGGER, weights=(tensor(),))], [*before, BEFORE_TRIGGER]
    assert [each.wait for each in pipeline_of(*launches).launches] == [NONE, *waits[1:]]
    assert [each.wait for each in pipeline_of(*launches, static_weights=True).launches] == waits


def test_a_call_that_reads_no_weight_early_is_chained_to_the_callers_kernel():
    assert pipeline_of(launch(BEFORE_TRIGGER, weights=(None, ()), racing=tensor())).launches[0].wait is BEFORE_TRIGGER


def waits_on_an_h100(case, arguments):
    pytest.importorskip("triton")
    planned = []
    with assume(H100), mock.patch.object(Pipeline, "build", lambda one: planned.append(one) or (lambda *call: None)):
        case.run(arguments(CPU, "triton"))
    return [each.wait for pipeline in planned for each in pipeline.launches]


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize(
    "case",
    [
        LinearCase("add_rms_norm", 1, 256),
        LinearCase("norm_linear", 1, 256, [(64, "fp8_block")]),
        LinearCase("a plain projection", 1, 256, [(64, "float")], normed=False, added=False, biased=True),
        MoeCase("fused_moe", 1, 256, 128, 4, 2, format="fp8_block", shared=128),
        BlockCase("moe_block", 1, 256, 128, 4, 2, format="fp8_block", shared=128),
    ],
    ids=lambda case: case.label,
)
def test_static_weights_chain_an_operators_first_launch_and_change_no_other(case, tokens):
    case = replace(case, tokens=tokens)
    default, static = waits_on_an_h100(case, case.arguments), waits_on_an_h100(case, case.timed_arguments)
    assert NONE not in static and default == [NONE, *static[1:]]


def test_static_weights_chain_a_prefill_and_an_update_is_always_chained():
    prefill, update = PrefillCase("", [70, 1]), UpdateCase("", [1])
    default, static = waits_on_an_h100(prefill, prefill.arguments), waits_on_an_h100(prefill, prefill.timed_arguments)
    assert NONE not in static and default == [NONE, *static[1:]]
    assert waits_on_an_h100(update, update.arguments) == [BEFORE_TRIGGER]


@pytest.fixture
def enforced():
    from early_accesses import declarations_enforced

    with declarations_enforced():
        yield


@pytest.mark.interpreter
@pytest.mark.parametrize("case", [*CHECKS, *ONE_RANK], ids=lambda case: f"{case.family}: {case.label}")
def test_a_kernel_touches_before_it_waits_only_what_its_launch_declares(case, enforced):
    arguments = case.timed_arguments(CPU, "triton")
    expected = case.expected(arguments)
    case.compare(arguments, case.run(arguments), expected)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"early": Early()}, r"linear_norm touches norm\.weight_ptr before it waits"),
        ({"wait": BEFORE_TRIGGER}, "linear_norm lets the next kernel start before it waits"),
    ],
)
def test_a_wrong_declaration_is_caught(changes, message, enforced, monkeypatch):
    from early_accesses import BrokenDeclaration

    add, case = Pipeline.add, LinearCase("", 2, 64, [(16, "float")])
    monkeypatch.setattr(Pipeline, "add", lambda pipeline, each: add(pipeline, replace(each, **changes)))
    with pytest.raises(BrokenDeclaration, match=message):
        case.run(case.timed_arguments(CPU, "triton"))
