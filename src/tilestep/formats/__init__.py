"""Weight formats. Nothing outside this package decides anything from a weight's dtype."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, UnsupportedType, check_flag, dtype_name
from tilestep.formats.base import WeightFormat
from tilestep.formats.dense import Dense
from tilestep.formats.fp4 import Mxfp4, Nvfp4
from tilestep.formats.fp8 import Fp8, Fp8Block
from tilestep.formats.int4 import Int4
from tilestep.formats.int8 import Int8
from tilestep.formats.w8a16 import Fp8BlockW8A16, Fp8W8A16, Int8GroupW8A16, Int8W8A16

# A format that is listed here is served, and is checked by the tests and by `tilestep check`.
FORMATS: dict[str, WeightFormat] = {
    format.name: format
    for format in (
        *(Int8(), Dense(), Fp8(), Fp8Block(), Int4(), Mxfp4(), Nvfp4()),
        *(Int8W8A16(), Int8GroupW8A16(), Fp8W8A16(), Fp8BlockW8A16()),
    )
}
_ALIASES = {"w8a8": "int8", "w8a16": "int8_w8a16"}

# What the constructors of `ExpertWeights` and `Projection` recognise. The first format of a dtype wins.
_BY_DTYPE = {dtype: each for each in reversed(FORMATS.values()) if not each.packed for dtype in each.code_dtypes}
CODE_DTYPES = tuple(dict.fromkeys(dtype for each in FORMATS.values() if not each.packed for dtype in each.code_dtypes))


def format_of(codes: Tensor, block_shape: Sequence[int] | None = None) -> WeightFormat:
    """The format of weights whose dtype is one of CODE_DTYPES."""
    format = _BY_DTYPE[codes.dtype]
    if block_shape is None:
        return format
    if not isinstance(format, Fp8):
        raise Unsupported(f"block_shape is given; with {format.name} weights, expected None")
    return Fp8Block.of(block_shape)


def refuse_packed(name: str, codes: object, owner: str) -> None:
    """Raise for a tensor of a dtype in which libraries pack their codes, and say how the class `owner` takes those."""
    if isinstance(codes, Tensor) and codes.dtype in (torch.int32, torch.uint8):
        raise UnsupportedType(
            f"{name} has dtype {dtype_name(codes.dtype)}; expected {' or '.join(map(dtype_name, CODE_DTYPES))}. "
            f"Pass packed codes to {owner}.from_checkpoint, under the names that their library gives them"
        )


def format_named(name: object, argument: str = "format", **options: Any) -> WeightFormat:
    """Return the format that a user's word names, with those of the `options` that are its fields."""
    format = FORMATS.get(_ALIASES.get(name.lower(), name.lower())) if isinstance(name, str) else None
    if format is None:
        raise Unsupported(f"{argument} is {name!r}; expected one of {', '.join(map(repr, [*FORMATS, *_ALIASES]))}")
    return replace(format, **{field.name: options[field.name] for field in fields(format) if field.name in options})


def format_to_quantize(name: object, group_size: object, symmetric: object, block_shape: object) -> WeightFormat:
    """Return the format that the arguments of a public `quantize` ask for."""
    sizes: Any = {"group_size": group_size, "zero_points": int(not check_flag("symmetric", symmetric))}
    return format_named(name, **sizes, **vars(Fp8Block.of(block_shape)))


@cache
def format_with_key(key: str) -> WeightFormat:
    name, *numbers = key.split()
    return type(FORMATS[name])(*map(int, numbers))
