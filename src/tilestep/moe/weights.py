"""A layer's expert weights, used where they lie."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tilestep._core.checks import FLOATS, check_int
from tilestep._runtime.launch import VARIES
from tilestep._runtime.plans import ALIGNMENT, Bundle
from tilestep.formats import CODE_DTYPES, FORMATS, format_of
from tilestep.formats.base import WeightFormat
from tilestep.moe.banks import Bank, check_bank, first_of, map_experts, tensors_of

PROJECTIONS = ("w13", "w2")
MAX_EXPERTS = 8192
MAX_FEATURES = 2**17  # An int8 dot product of this length still fits int32.
_PLAIN_NPU_FORMATS = {0, 2, 30}  # NCHW, ND and NCDHW.


def bank_names(format: WeightFormat) -> list[str]:
    """The tensors of a layer in this format, in the order in which `ExpertWeights` holds them."""
    return [projection + suffix for suffix in format.suffixes for projection in PROJECTIONS]


class ExpertWeights(Bundle):
    """Wraps a layer's experts without copying them.

    w13 is [experts, 2 * intermediate, hidden], gate rows and then up rows, and w2 is [experts, hidden, intermediate].
    They are int8 with scales [experts, rows] or [experts, rows, 1], or floats with no scales. Each of the four may
    also be a list with a tensor per expert. Change an expert with `copy_`: its address is remembered.
    """

    _format: WeightFormat
    _banks: tuple[Any, ...]
    # If any bank is a list, the device table [banks, experts, (address, row stride, column stride)], and for each bank
    # the two strides that its experts share, and whether all their addresses are aligned.
    _table: Tensor | None = None
    _layouts: tuple[int, ...] = ()

    def __init__(self, w13: Bank, w2: Bank, w13_scale: Bank | None = None, w2_scale: Bank | None = None) -> None:
        given = {"w13": w13, "w2": w2, "w13_scale": w13_scale, "w2_scale": w2_scale}
        banks = {name: tuple(bank) if isinstance(bank, list) else bank for name, bank in given.items()}
        if not torch.compiler.is_compiling():
            _check_codes(banks["w13"])
        format = format_of(first_of(w13))
        names = bank_names(format)
        for name, bank in banks.items():
            if bank is not None and name not in names:
                raise ValueError(f"{name} is given; with {format.name} weights, expected None")
        self._hold(format, tuple(banks[name] for name in names))

    def _hold(self, format: WeightFormat, banks: tuple[Any, ...]) -> None:
        self._format, self._banks = format, banks
        listed = any(isinstance(bank, tuple) for bank in banks)
        if torch.compiler.is_compiling():  # The operator checks again when it runs.
            if listed:
                raise ValueError("an ExpertWeights of lists records addresses; build it outside the compiled function")
            return
        self._check()
        if listed:
            self._index_experts()

    @classmethod
    def _of(cls, format: WeightFormat, banks: Sequence[Any]) -> "ExpertWeights":
        """From the tensors of `bank_names(format)`."""
        weights = cls.__new__(cls)
        weights._hold(format, tuple(tuple(bank) if isinstance(bank, list) else bank for bank in banks))
        return weights

    @classmethod
    def quantize(cls, w13: Bank, w2: Bank) -> "ExpertWeights":
        """New int8 weights from float ones, symmetric per output row. Lists give lists."""
        for name, bank in (("w13", w13), ("w2", w2)):
            check_bank(name, tuple(bank) if isinstance(bank, list) else bank, FLOATS, [("rows", "columns")])
        return cls(w13, w2)._converted(FORMATS["int8"])

    @torch.no_grad()
    def _converted(self, format: WeightFormat) -> "ExpertWeights":
        """These float weights in another format."""
        parts = [map_experts(format.quantize, bank) for bank in (self.w13, self.w2)]
        return self._of(format, [bank for pair in zip(*parts, strict=True) for bank in pair])

    @torch.no_grad()
    def dequantize(self) -> tuple[Tensor, Tensor]:
        """w13 and w2 as new fp32 tensors, [experts, 2 * intermediate, hidden] and [experts, hidden, intermediate]."""
        return self._dequantized("w13", torch.float32), self._dequantized("w2", torch.float32)

    def _dequantized(self, projection: str, dtype: torch.dtype) -> Tensor:
        shape = self._format.matrix_shape(first_of(getattr(self, projection)))
        result = torch.empty(self.num_experts, *shape, dtype=dtype, device=self.device)
        for expert, place in enumerate(result):
            place.copy_(self._format.dequantize(self._expert(projection, expert), dtype))
        return result

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def w13(self) -> Bank:
        return self._banks[0]

    @property
    def w2(self) -> Bank:
        return self._banks[1]

    @property
    def w13_scale(self) -> Bank | None:
        return self._named().get("w13_scale")

    @property
    def w2_scale(self) -> Bank | None:
        return self._named().get("w2_scale")

    @property
    def num_experts(self) -> int:
        return len(self.w13) if isinstance(self.w13, tuple) else self._banks[0].shape[0]

    @property
    def hidden_size(self) -> int:
        return self._format.matrix_shape(first_of(self.w13))[1]

    @property
    def intermediate_size(self) -> int:
        return self._format.matrix_shape(first_of(self.w2))[1]

    @property
    def dtype(self) -> torch.dtype:
        return first_of(self.w13).dtype

    @property
    def device(self) -> torch.device:
        return first_of(self.w13).device

    @property
    def quantized(self) -> bool:
        return self._format.name != "float"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self._banks))

    def __repr__(self) -> str:
        return (
            f"ExpertWeights(experts={self.num_experts}, hidden={self.hidden_size}, "
            f"intermediate={self.intermediate_size}, dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other addresses, so it must build a table of its own.
        return type(self), self._banks

    def _check(self) -> None:
        """Raise unless the banks describe one layer."""
        _check_codes(self.w13)
        codes, format = first_of(self.w13), self._format
        rows, hidden = format.matrix_shape(codes)
        check_int("the hidden size of w13", hidden, 1, MAX_FEATURES - 1)
        check_int("the number of rows in w13", rows, 2, 2 * (MAX_FEATURES - 1))
        if rows % 2:
            raise ValueError(f"w13 has {rows} rows; expected gate rows and then as many up rows")
        parts = zip(format.parts(codes, rows, hidden), format.parts(codes, hidden, rows // 2), strict=True)
        for (name, bank), part in zip(self._named().items(), (part for pair in parts for part in pair), strict=True):
            if bank is None and name not in PROJECTIONS:
                raise ValueError(f"{name} is None; with {format.name} weights, expected a tensor")
            check_bank(name, bank, part.dtypes, part.shapes, self.num_experts, self.device)
        if self.device.type == "npu":
            _refuse_private_formats([tensor for tensor in tensors_of(self._banks) if isinstance(tensor, Tensor)])

    def _index_experts(self) -> None:
        # Aliases of our own keep each address alive, even if the caller rebinds a parameter's data.
        self._banks = tree_map_only(Tensor, Tensor.detach, self._banks)
        table = [[(t.data_ptr(), t.stride(0), t.stride(-1)) for t in bank] for bank in self._banks]
        self._table = torch.tensor(table, dtype=torch.int64, device=self.device)
        layouts = []
        for entries in table:
            addresses, *strides = zip(*entries, strict=True)
            layouts += [stride[0] if len(set(stride)) == 1 else VARIES for stride in strides]
            layouts.append(int(all(address % ALIGNMENT == 0 for address in addresses)))
        self._layouts = (self.num_experts, *layouts)

    # What follows is for the rest of tilestep.

    def _named(self) -> dict[str, Any]:
        return dict(zip(bank_names(self._format), self._banks, strict=True))

    def _parts(self, projection: str) -> tuple[Any, ...]:
        """The banks of "w13" or of "w2", in the order of the format's parts."""
        return self._banks[PROJECTIONS.index(projection) :: len(PROJECTIONS)]

    def _expert(self, projection: str, expert: int) -> list[Tensor]:
        return [bank[expert] for bank in self._parts(projection)]

    def _map(self, function: Callable[[Any], Bank]) -> "ExpertWeights":
        """Weights of the same format, with `function` applied to each bank."""
        return self._of(self._format, [function(bank) for bank in self._banks])

    def _operands(self) -> tuple[Any, ...]:
        if self._table is None:
            return (self._format.name, None, None, *self._banks)
        return (self._format.name, self._table, self._layouts, *map(first_of, self._banks))

    def _operand_names(self) -> list[str]:
        return ["format", "table", "layouts", *bank_names(self._format)]

    def _for_planner(self, operands: Sequence[Any]) -> "ExpertWeights":
        """Each bank becomes a stand-in for a stack, which is `aligned` only if every expert is."""
        _, table, layouts, *specs = operands
        banks = []
        for index, (spec, bank) in enumerate(zip(specs, self._banks, strict=True)):
            if table is None:
                aligned = spec.aligned and spec.stride(0) * spec.element_size() % ALIGNMENT == 0
                banks.append(replace(spec, aligned=aligned))
            else:
                shape = (self.num_experts, *spec.shape) if isinstance(bank, tuple) else spec.shape
                *strides, aligned = layouts[1 + 3 * index : 4 + 3 * index]
                banks.append(replace(spec, shape=shape, strides=(0, *strides)[: len(shape)], aligned=bool(aligned)))
        return self._unchecked(self._format, banks, table)

    @classmethod
    def _unchecked(
        cls, format: WeightFormat, banks: Sequence[Any], table: Tensor | None = None, layouts: Sequence[int] = ()
    ) -> "ExpertWeights":
        """For a caller on a hot path. An operator checks the weights whenever it makes a plan."""
        weights = cls.__new__(cls)
        weights._format, weights._banks, weights._table, weights._layouts = format, tuple(banks), table, tuple(layouts)
        return weights

    def _pack(self) -> tuple[str, list[Tensor], list[int], Tensor | None]:
        """As arguments of a torch op. The integers are each bank's length (0 for a stack), and then the layouts."""
        lengths = [len(bank) if isinstance(bank, tuple) else 0 for bank in self._banks]
        return self._format.name, tensors_of(self._banks), [*lengths, *self._layouts], self._table

    @classmethod
    def _unpack(
        cls, format: str, tensors: Sequence[Tensor], numbers: Sequence[int], table: Tensor | None
    ) -> "ExpertWeights":
        rest, count = iter(tensors), len(PROJECTIONS) * len(FORMATS[format].suffixes)
        banks = [tuple(next(rest) for _ in range(length)) if length else next(rest) for length in numbers[:count]]
        return cls._unchecked(FORMATS[format], banks, table, numbers[count:])


def _check_codes(w13: Any) -> None:
    """What must hold before the format can be told."""
    check_bank("w13", w13, CODE_DTYPES, [("2 * intermediate", "hidden")])
    check_int("the number of experts in w13", len(w13) if isinstance(w13, tuple) else w13.shape[0], 1, MAX_EXPERTS)


def _refuse_private_formats(tensors: Sequence[Tensor]) -> None:
    """A tensor in one of an NPU's tiled formats reports the strides of a plain one."""
    for found in {int(importlib.import_module("torch_npu").get_npu_format(t)) for t in tensors} - _PLAIN_NPU_FORMATS:
        raise ValueError(
            f"w13 or w2 is in NPU format {found} (29 is FRACTAL_NZ); expected ND, as from npu_format_cast(weight, 2)"
        )
