"""A traceback through generated code shows that code."""

import linecache
import traceback
from unittest import mock

import pytest
import torch
from helpers import CPU

from tilestep import Unsupported, add_rms_norm
from tilestep._runtime.codegen import Function
from tilestep.harness.families.linear.cases import LinearCase


def function_of(line):
    function = Function("example", "x")
    function.add(line)
    return function.compile()


def generated_lines(raised):
    linecache.checkcache()  # It drops entries whose file has gone, and these never had one.
    return [frame.line for frame in traceback.extract_tb(raised.tb) if frame.filename.startswith("<tilestep")]


def test_functions_of_one_name_each_show_their_own_source():
    functions = {line: function_of(line) for line in ("return 1 // x", "return 2 % x")}
    for line, function in functions.items():
        with pytest.raises(ZeroDivisionError) as raised:
            function(0)
        assert generated_lines(raised) == [line]


def test_generating_the_same_source_again_adds_no_entry():
    function_of("return x")
    before = set(linecache.cache)
    function_of("return x")
    assert set(linecache.cache) == before


def test_a_refused_overlap_shows_the_generated_check():
    x = torch.ones(2, 8)
    with pytest.raises(Unsupported, match="overlaps") as raised:
        add_rms_norm(x, torch.ones(8), out=x)
    (line,) = generated_lines(raised)
    assert "addresses[" in line and "'out'" in line


@pytest.mark.interpreter
def test_a_launch_that_fails_shows_the_generated_launcher():
    case = LinearCase("", 2, 8)
    failing = mock.patch("tilestep._runtime.triton_compat.interpret", side_effect=RuntimeError("failed"))
    with failing, pytest.raises(RuntimeError, match="failed") as raised:
        case.run(case.arguments(CPU, "triton"))
    (line,) = generated_lines(raised)
    assert ".interpret(" in line
