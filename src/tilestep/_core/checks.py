"""Argument checks. Each error names the argument, what came and what was expected."""

import math
import operator
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilestep._core.sizes import Size, TensorSpec

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
FLAGS = (torch.bool, torch.uint8, torch.int8, *INDICES)

INT32_MAX = 2**31 - 1
# Token and row counts are 32-bit in the kernels, with room left for a tile's overhang.
MAX_COUNT = 2**30

SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off", "none"), False),
}

# An int is a required size, and a str names a size that is free.
Shape = Sequence[int | str]


class Unsupported(ValueError):
    """tilestep does not take this call or layer, and has written nothing. The message says why.

    It is the only error on which an engine adapter hands work back, so any other error fails the request.
    """


class UnsupportedType(Unsupported, TypeError):
    """An `Unsupported` whose reason is an argument's type or dtype. It is a TypeError too, as callers expect."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype], *shapes: Shape, device: torch.device | None = None
) -> None:
    """Require a dense tensor of one of `dtypes` and one of `shapes`, on `device` if that is given."""
    if not isinstance(value, Tensor | TensorSpec):
        raise UnsupportedType(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise UnsupportedType(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        expected = " or ".join(map(dtype_name, dtypes))
        raise UnsupportedType(f"{name} has dtype {dtype_name(value.dtype)}; expected {expected}")
    if not any(_fits(value.shape, shape) for shape in shapes):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise Unsupported(f"{name} has shape {list(value.shape)}; expected {expected}")
    if device is not None and value.device != device:
        raise Unsupported(f"{name} is on {value.device}; expected {device}, where the other tensors are")


def check_optional(
    name: str, value: object, dtypes: Sequence[torch.dtype], *shapes: Shape, device: torch.device | None = None
) -> None:
    if value is not None:
        check_tensor(name, value, dtypes, *shapes, device=device)


def _fits(actual: Sequence[int], shape: Shape) -> bool:
    if len(actual) != len(shape):
        return False
    return all(isinstance(wanted, str) or size == wanted for size, wanted in zip(actual, shape, strict=True))


def check_int(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    """Require an integer from `low` to `high`, and return it as a plain int."""
    if isinstance(value, (bool, Tensor)) or not hasattr(value, "__index__"):  # torch 2.7 cannot trace a union of types.
        raise UnsupportedType(f"{name} must be an int, got {type(value).__name__}")
    number: Any = value if isinstance(value, Size) else operator.index(value)
    if not low <= number <= high:
        raise Unsupported(f"{name} is {number}; expected {low} to {high}")
    return number


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise UnsupportedType(f"{name} must be a number, got {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise Unsupported(f"{name} is {value}; expected a finite number above 0")


def check_flag(name: str, value: Any) -> bool:
    """Require a bool, NumPy's included, or 0 or 1."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise UnsupportedType(f"{name} must be True or False, got {value!r:.40}")
    return bool(value)


def check_device(device: object) -> None:
    """Require a device. Without this check, `Tensor.to` would also take a dtype or a tensor."""
    if not isinstance(device, torch.device | str | int):
        raise UnsupportedType(f"device must be a torch.device, a str or an int, got {type(device).__name__}")


# Every call looks for this variable, and `os.environ` takes a microsecond to find that one is not set.
_ENVIRONMENT, _CHECK_VALUES = os.environ._data, os.environ.encodekey("TILESTEP_CHECK_VALUES")  # type: ignore[attr-defined]


def env_flag(name: str) -> bool:
    """Read an on/off environment variable, which is off unless it is set."""
    given = os.environ.get(name, "")
    if (word := given.strip().lower()) not in SWITCH_WORDS:
        raise ValueError(f"{name} is {given!r}; expected 1 or 0")
    return SWITCH_WORDS[word]


def checking_values() -> bool:
    """Whether wrong values in device tensors should raise, at the cost of a sync."""
    return _CHECK_VALUES in _ENVIRONMENT and env_flag("TILESTEP_CHECK_VALUES")


def refuse_values(name: str, values: Tensor, wrong: Tensor, expected: str) -> None:
    """Raise for the first element of `values` that `wrong` marks. This check synchronises with the device."""
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} is {values[tuple(where)].item()}; expected {expected}")


def refuse_repeats(name: str, values: Tensor, used: Tensor, expected: str) -> None:
    """Raise if two of the values that `used` marks are equal. This check synchronises with the device."""
    _, owner, uses = torch.where(used, values, -1).unique(return_inverse=True, return_counts=True)
    refuse_values(name, values, used & (uses[owner] > 1), expected)


def check_start_values(starts: Tensor, tokens: int) -> None:
    """Require `query_start_loc` to rise within 0 to `tokens`, before any padding. This check reads the device."""
    padding = (starts == -1).flip(0).cumprod(0).flip(0).bool()
    padding[:1] = False
    wrong = ~padding & ((starts < 0) | (starts > tokens) | (starts < starts.cummax(0).values))
    refuse_values("query_start_loc", starts, wrong, f"values from 0 to {tokens} that never decrease, then only -1")
