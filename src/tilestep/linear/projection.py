"""A dense layer's weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    Unsupported,
    check_device,
    check_int,
    check_optional,
    check_tensor,
)
from tilestep._runtime.plans import Bundle, Packed
from tilestep.formats import CODE_DTYPES, format_named, format_of, format_with_key
from tilestep.formats.base import Matrix, WeightFormat

MAX_INPUTS = 32768  # A program holds a whole token in its registers.


class Projection:
    """Wraps the weight of y = x . weight^T + bias, [outputs, inputs], without copying it.

    A float weight has no `scale`. An int8 or float8_e4m3fn one has a scale for each output or, in FP8 with a
    `block_shape` such as (128, 128), for each block. A weight is its code times its scale.
    """

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    _key: str

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor | None = None,
        *,
        block_shape: Sequence[int] | None = None,
        bias: Tensor | None = None,
    ) -> None:
        if not torch.compiler.is_dynamo_compiling():  # The operator checks again when it runs.
            check_tensor("weight", weight, CODE_DTYPES, ("outputs", "inputs"))
        self.weight, self.scale, self.bias, self._key = weight, scale, bias, format_of(weight, block_shape).key
        if not torch.compiler.is_dynamo_compiling():
            self._check("")

    @classmethod
    def quantize(cls, weight: Tensor, format: str = "fp8_block", *, bias: Tensor | None = None) -> "Projection":
        """From a float weight, to "fp8_block" (in blocks of 128 x 128), "fp8", "int8" or "float"."""
        check_tensor("weight", weight, FLOATS, ("outputs", "inputs"))
        if (chosen := format_named(format)).packed:
            raise Unsupported(f'format is {format!r}; expected "fp8_block", "fp8", "int8" or "float"')
        codes, *scales = chosen.quantize(weight.detach(), Matrix(*weight.shape))
        projection = cls._unchecked(chosen.key, codes, scales[0] if scales else None, bias)
        projection._check("")
        return projection

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for, in fp32."""
        return self._format.dequantize(self._parts, self._matrix, torch.float32)

    def to(self, device: torch.device | str | int) -> "Projection":
        """The same projection on `device`. Tensors that are there already are not copied."""
        check_device(device)
        return self._unchecked(self._key, *[None if each is None else each.to(device) for each in self._tensors])

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def __repr__(self) -> str:
        outputs, inputs = self.weight.shape
        return f"Projection(outputs={outputs}, inputs={inputs}, format={self.format!r}, device={self.device})"

    # What follows is for the rest of tilestep.

    @property
    def _format(self) -> WeightFormat:
        return format_with_key(self._key)

    @property
    def _matrix(self) -> Matrix:
        return Matrix(*self.weight.shape)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.scale is None else (self.weight, self.scale)

    @property
    def _tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.scale, self.bias

    def _check(self, prefix: str) -> None:
        check_tensor(f"{prefix}weight", self.weight, self._format.code_dtypes, ("outputs", "inputs"))
        outputs = check_int(f"{prefix}weight's number of outputs", self.weight.shape[0], 1, 2**24)
        check_int(f"{prefix}weight's number of inputs", self.weight.shape[1], 1, MAX_INPUTS)
        _, *scales = self._format.parts(self.weight, self._matrix)
        if scales:
            check_tensor(f"{prefix}scale", self.scale, scales[0].dtypes, *scales[0].shapes, device=self.device)
        elif self.scale is not None:
            raise Unsupported(f"{prefix}scale is given; with a float weight, expected None")
        check_optional(f"{prefix}bias", self.bias, FLOATS, (outputs,), device=self.device)

    @classmethod
    def _unchecked(cls, key: str, weight: Any, scale: Tensor | None, bias: Tensor | None) -> "Projection":
        projection = cls.__new__(cls)
        projection._key, projection.weight, projection.scale, projection.bias = key, weight, scale, bias
        return projection


class Projections(Bundle):
    """The projections of one call."""

    def __init__(self, each: Sequence[Projection]) -> None:
        self.each = each

    def _pack(self) -> Packed:
        return ",".join([one._key for one in self.each]), [t for one in self.each for t in one._tensors], [], []

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        keys = key.split(",") if key else []
        return cls([Projection._unchecked(key, *tensors[3 * i : 3 * i + 3]) for i, key in enumerate(keys)])

    def _operands(self) -> Sequence[Any]:
        return [value for one in self.each for value in (one._key, one.weight, one.scale, one.bias)]

    def _operand_names(self) -> list[str]:
        return [f"{i}.{name}" for i in range(len(self.each)) for name in ("format", "weight", "scale", "bias")]

    def _for_planner(self, operands: Sequence[Any]) -> "Projections":
        return Projections([Projection._unchecked(*operands[i : i + 4]) for i in range(0, len(operands), 4)])
