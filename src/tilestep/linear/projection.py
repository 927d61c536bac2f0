"""A dense layer's weights."""

from collections.abc import Mapping, Sequence
from itertools import islice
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
from tilestep.formats import CODE_DTYPES, format_of, format_to_quantize, format_with_key, refuse_packed
from tilestep.formats.base import Matrix, WeightFormat
from tilestep.linear.checkpoint import read_linear

MAX_INPUTS = 32768  # A program holds a whole token in its registers.
_MAX_OUTPUTS = 2**24
_OPERAND_NAMES = ("format", "weight", "scale", "bias", "extra", "in_features")


class Projection:
    """Wraps the weight of y = x . weight^T + bias, [outputs, inputs], without copying it.

    A float weight has no `scale`. An int8 or float8_e4m3fn one has a scale for each output or, in FP8 with a
    `block_shape` such as (128, 128), for each block. A weight is its code times its scale. 4-bit and weight-only
    projections come from `quantize` or `from_checkpoint`.
    """

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    _key: str
    # Only packed formats have these two.
    _extra: Tensor | None = None  # A third part: int4's zero points, or NVFP4's second scales.
    _inputs: int | None = None  # A row of packed codes is padded, so its length does not say how many there are.

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor | None = None,
        *,
        block_shape: Sequence[int] | None = None,
        bias: Tensor | None = None,
    ) -> None:
        if not torch.compiler.is_dynamo_compiling():  # The operator checks again when it runs.
            refuse_packed("weight", weight, "Projection")
            check_tensor("weight", weight, CODE_DTYPES, ("outputs", "inputs"))
        self.weight, self.scale, self.bias, self._key = weight, scale, bias, format_of(weight, block_shape).key
        if not torch.compiler.is_dynamo_compiling():
            self._check("")

    @classmethod
    def quantize(
        cls,
        weight: Tensor,
        format: str = "fp8_block",
        *,
        group_size: int = 128,
        symmetric: bool = True,
        block_shape: Sequence[int] = (128, 128),
        bias: Tensor | None = None,
    ) -> "Projection":
        """Return a projection from a float weight, each value of which is rounded to the nearest one of `format`.

        `group_size` is for int4 and int8 in groups, `symmetric` for int4, and `block_shape` for FP8 in blocks. The
        bias is not copied.
        """
        check_tensor("weight", weight, FLOATS, ("outputs", "inputs"))
        chosen, matrix = format_to_quantize(format, group_size, symmetric, block_shape), Matrix(*weight.shape)
        _check_sizes("", matrix)
        projection = cls._of(chosen, chosen.quantize(weight.detach(), matrix), matrix.k, bias)
        if projection.scale is not None:
            chosen.check_scales("weight", projection.scale)
        return projection

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        quantization_config: Mapping[str, Any] | None = None,
        *,
        prefix: str | None = None,
    ) -> "Projection":
        """Read one linear layer from its tensors, named as in a checkpoint below the module, such as "qweight".

        `quantization_config` is config.json's. `prefix` is the module's full name in the checkpoint, such as
        "model.layers.3.linear_attn.out_proj". It is needed where the config has rules for each module and the tensors
        fit more than one. The result is a repacked copy, on the tensors' device.
        """
        (format, parts, inputs), bias = read_linear(tensors, quantization_config, prefix)
        return cls._of(format, parts, inputs, bias)

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for, [outputs, inputs] in fp32."""
        return self._format.dequantize(self._parts, self._matrix, torch.float32)

    def to(self, device: torch.device | str | int) -> "Projection":
        """The same projection on `device`. Tensors that are there already are not copied."""
        check_device(device)
        moved: list[Any] = [each.to(device) if isinstance(each, Tensor) else each for each in self._operands()]
        return self._unchecked(*moved)

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def in_features(self) -> int:
        return self.weight.shape[1] if self._inputs is None else self._inputs

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._parts, self.bias) if tensor is not None)

    def __repr__(self) -> str:
        sizes = f"outputs={self.out_features}, inputs={self.in_features}"
        return f"Projection({sizes}, format={self.format!r}, device={self.device})"

    # What follows is for the rest of tilestep.

    @property
    def _format(self) -> WeightFormat:
        return format_with_key(self._key)

    @property
    def _matrix(self) -> Matrix:
        return Matrix(self.out_features, self.in_features)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return tuple(part for part in (self.weight, self.scale, self._extra) if part is not None)

    def _operands(self) -> tuple[Any, ...]:
        """Return the arguments from which `_unchecked` builds this projection."""
        if self._inputs is None:
            return self._key, self.weight, self.scale, self.bias
        return self._key, self.weight, self.scale, self.bias, self._extra, self._inputs

    def _check(self, prefix: str) -> None:
        format = self._format
        check_tensor(f"{prefix}weight", self.weight, format.code_dtypes, ("outputs", "inputs"))
        _check_sizes(prefix, self._matrix)
        parts = format.parts(self.weight, self._matrix)
        if len(parts) == 1 and self.scale is not None:
            raise Unsupported(f"{prefix}scale is given; with a float weight, expected None")
        for suffix, tensor, part in zip(format.suffixes, (self.weight, self.scale, self._extra), parts, strict=False):
            name = prefix + (suffix.removeprefix("_") or "weight")
            check_tensor(name, tensor, part.dtypes, *part.shapes, device=self.device)
        check_optional(f"{prefix}bias", self.bias, FLOATS, (self.out_features,), device=self.device)

    @classmethod
    def _of(cls, format: WeightFormat, parts: Sequence[Tensor], inputs: int, bias: Tensor | None) -> "Projection":
        """Wrap and check the parts of a matrix in any format."""
        weight, scale, extra = (*parts, None, None)[:3]
        projection = cls._unchecked(format.key, weight, scale, bias, extra, inputs if format.packed else None)
        projection._check("")
        return projection

    @classmethod
    def _unchecked(
        cls,
        key: str,
        weight: Any,
        scale: Tensor | None,
        bias: Tensor | None,
        extra: Tensor | None = None,
        inputs: int | None = None,
    ) -> "Projection":
        projection = cls.__new__(cls)
        projection._key, projection.weight, projection.scale, projection.bias = key, weight, scale, bias
        projection._extra, projection._inputs = extra, inputs
        return projection


def _check_sizes(prefix: str, matrix: Matrix) -> None:
    check_int(f"{prefix}weight's number of outputs", matrix.n, 1, _MAX_OUTPUTS)
    check_int(f"{prefix}weight's number of inputs", matrix.k, 1, MAX_INPUTS)


class Projections(Bundle):
    """The projections of one call."""

    def __init__(self, each: Sequence[Projection]) -> None:
        self.each = each

    def _pack(self) -> Packed:
        """Each projection has four tensors, and an integer that is 0 unless its codes are packed."""
        tensors = [tensor for one in self.each for tensor in (one.weight, one.scale, one.bias, one._extra)]
        inputs = [0 if one._inputs is None else one._inputs for one in self.each]
        return ",".join([one._key for one in self.each]), tensors, inputs, []

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        keys, rest = key.split(",") if key else [], iter(tensors)
        each: list[Any] = [(key, *islice(rest, 4), inputs or None) for key, inputs in zip(keys, integers, strict=True)]
        return cls([Projection._unchecked(*own) for own in each])

    def _operands(self) -> Sequence[Any]:
        return [value for one in self.each for value in one._operands()]

    def _operand_names(self) -> list[str]:
        return [f"{i}.{name}" for i, one in enumerate(self.each) for name in _OPERAND_NAMES[: len(one._operands())]]

    def _for_planner(self, operands: Sequence[Any]) -> "Projections":
        rest = iter(operands)
        return Projections([Projection._unchecked(*islice(rest, len(one._operands()))) for one in self.each])
