"""`nested` turns arguments by name into the tuple that one kernel passes to another."""

from types import SimpleNamespace

import pytest
import torch

from tilestep._runtime.launch import Fixed, Launch, Pointer, nested


def _scale(x_ptr, count: "int32", BLOCK, token):  # noqa: F821
    """It stands for a jitted function, whose annotations print in this way."""


SCALE, X = SimpleNamespace(fn=_scale), Pointer(0, torch.float32)


def test_a_parameter_is_given_or_inherited_or_left_to_the_kernel():
    launch = Launch(None, (1,), {"x_ptr": X, "BLOCK": 64, "spare": 1})
    x, count, block = nested(SCALE, {"BLOCK": 16, "count": 3}, inherit=launch, leave=["token"])
    assert (x, count.value, count.type, block) == (X, 3, "i32", Fixed(16))


@pytest.mark.parametrize(
    ("names", "leave", "message"),
    [
        ("x_ptr BLOCK", ["token"], "_scale needs an argument for count"),
        ("x_ptr count BLOCK", [], "_scale needs an argument for token"),
        ("x_ptr count BLOCK BLOKC", ["token"], "_scale takes no argument for BLOKC"),
        ("x_ptr count BLOCK token", ["token"], "_scale takes no argument for token"),
        ("x_ptr BLOCK token", ["count"], "_scale does not end with the parameters count"),
    ],
)
def test_a_wrong_or_missing_argument_is_named(names, leave, message):
    with pytest.raises(TypeError, match=message):
        nested(SCALE, dict.fromkeys(names.split(), 1), leave=leave)
