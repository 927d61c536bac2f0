"""A layer's expert weights, used where they lie."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tilestep._core.checks import FLOATS, Shape, check_int, check_tensor
from tilestep._core.plans import ALIGNMENT
from tilestep.moe.quantize import quantize_rows

# One tensor with experts on its first axis, or a tensor per expert.
Bank = Tensor | Sequence[Tensor]
BANKS = ("w13", "w2", "w13_scale", "w2_scale")
MAX_EXPERTS = 8192
MAX_FEATURES = 2**17  # An int8 dot product of this length still fits int32.
VARIES = -1
_PLAIN_NPU_FORMATS = {0, 2, 30}  # NCHW, ND and NCDHW.


class BankLayout(NamedTuple):
    """What all experts of a bank have in common. A stride that they do not share is VARIES."""

    row_stride: int
    column_stride: int
    aligned: int


class ExpertWeights:
    """Wraps a layer's experts without copying them.

    w13 is [experts, 2 * intermediate, hidden], gate rows and then up rows, and w2 is [experts, hidden, intermediate].
    They are int8 with scales [experts, rows] or [experts, rows, 1], or floats with no scales. Each of the four may
    also be a list with a tensor per expert. Change an expert with `copy_`: its address is remembered.
    """

    def __init__(self, w13: Bank, w2: Bank, w13_scale: Bank | None = None, w2_scale: Bank | None = None) -> None:
        self._banks: tuple[Any, ...] = tuple(
            tuple(bank) if isinstance(bank, (list, tuple)) else bank for bank in (w13, w2, w13_scale, w2_scale)
        )
        self._table: Tensor | None = None
        self._layouts: tuple[int, ...] = ()
        listed = any(isinstance(bank, tuple) for bank in self._banks)
        if torch.compiler.is_compiling():  # The operator checks again when it runs.
            if listed:
                raise ValueError("an ExpertWeights of lists records addresses; build it outside the compiled function")
            return
        self._check()
        if listed:
            self._index_experts()

    @classmethod
    @torch.no_grad()
    def quantize(cls, w13: Bank, w2: Bank) -> "ExpertWeights":
        """New int8 weights from float ones, symmetric per output row. Lists give lists."""
        for name, bank in (("w13", w13), ("w2", w2)):
            _check_bank(name, tuple(bank) if isinstance(bank, list) else bank, FLOATS, [("rows", "columns")])
        source = cls(w13, w2)
        (q13, scale13), (q2, scale2) = _quantize_bank(source.w13), _quantize_bank(source.w2)
        return cls(q13, q2, scale13, scale2)

    @property
    def w13(self) -> Bank:
        return self._banks[0]

    @property
    def w2(self) -> Bank:
        return self._banks[1]

    @property
    def w13_scale(self) -> Bank | None:
        return self._banks[2]

    @property
    def w2_scale(self) -> Bank | None:
        return self._banks[3]

    @property
    def num_experts(self) -> int:
        return len(self.w13)

    @property
    def hidden_size(self) -> int:
        return _first(self.w13).shape[-1]

    @property
    def intermediate_size(self) -> int:
        return _first(self.w2).shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return _first(self.w13).dtype

    @property
    def device(self) -> torch.device:
        return _first(self.w13).device

    @property
    def quantized(self) -> bool:
        return self.dtype == torch.int8

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def __repr__(self) -> str:
        return (
            f"ExpertWeights(experts={self.num_experts}, hidden={self.hidden_size}, "
            f"intermediate={self.intermediate_size}, dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other addresses, so it must build a table of its own.
        return type(self), self._banks

    def _check(self) -> None:
        """Raise unless the four banks describe one layer."""
        _check_bank("w13", self.w13, (torch.int8, *FLOATS), [("2 * intermediate", "hidden")])
        experts = check_int("the number of experts in w13", self.num_experts, 1, MAX_EXPERTS)
        rows, hidden = _first(self.w13).shape[-2:]
        check_int("the hidden size of w13", hidden, 1, MAX_FEATURES - 1)
        check_int("the number of rows in w13", rows, 2, 2 * (MAX_FEATURES - 1))
        if rows % 2:
            raise ValueError(f"w13 has {rows} rows; expected gate rows and then as many up rows")
        _check_bank("w13", self.w13, (self.dtype,), [(rows, hidden)], experts, self.device)
        _check_bank("w2", self.w2, (self.dtype,), [(hidden, rows // 2)], experts, self.device)
        if self.device.type == "npu":
            _refuse_private_formats(self._tensors())
        for name, scale, count in (("w13_scale", self.w13_scale, rows), ("w2_scale", self.w2_scale, hidden)):
            if (scale is None) == self.quantized:
                came, expected = ("None", "one scale a row") if self.quantized else ("given", "None")
                raise ValueError(f"{name} is {came}; with {self.dtype} weights, expected {expected}")
            if scale is not None:
                _check_bank(name, scale, FLOATS, [(count,), (count, 1)], experts, self.device)
                _check_bank(name, scale, (_first(scale).dtype,), [(count,), (count, 1)])

    def _tensors(self) -> list[Tensor]:
        banks = [bank for bank in self._banks if bank is not None]
        return [tensor for bank in banks for tensor in (bank if isinstance(bank, tuple) else (bank,))]

    def _index_experts(self) -> None:
        """Build the device table, [banks, experts, (address, row stride, column stride)]."""
        # Aliases of our own keep each address alive, even if the caller rebinds a parameter's data.
        self._banks = tree_map_only(Tensor, Tensor.detach, self._banks)
        table = [[(t.data_ptr(), t.stride(0), t.stride(-1)) for t in bank] for bank in self._banks if bank is not None]
        self._table = torch.tensor(table, dtype=torch.int64, device=self.device)
        layouts = [self.num_experts]
        for entries in table:
            addresses, *strides = zip(*entries, strict=True)
            layouts += [stride[0] if len(set(stride)) == 1 else VARIES for stride in strides]
            layouts.append(int(all(address % ALIGNMENT == 0 for address in addresses)))
        self._layouts = tuple(layouts)

    # What follows is for the operators.

    def _operands(self) -> tuple[Any, ...]:
        """A tensor of each bank, the table, and what else a plan depends on."""
        if self._table is None:
            return (*self._banks, None, None)
        return (*(None if bank is None else _first(bank) for bank in self._banks), self._table, self._layouts)

    def _layout(self, bank: int) -> BankLayout:
        if self._table is not None:
            return BankLayout(*self._layouts[1 + 3 * bank : 4 + 3 * bank])
        tensor = self._banks[bank]
        aligned = (tensor.data_ptr() | tensor.stride(0) * tensor.element_size()) % ALIGNMENT == 0
        return BankLayout(tensor.stride(1), tensor.stride(-1), aligned)

    def _pack(self) -> tuple[list[Tensor], list[int], Tensor | None]:
        """As arguments of a torch op. The integers are each bank's length (-1 for one tensor), then the layouts."""
        lengths = [0 if bank is None else len(bank) if isinstance(bank, tuple) else -1 for bank in self._banks]
        return self._tensors(), [*lengths, *self._layouts], self._table

    @classmethod
    def _unpack(cls, tensors: Sequence[Tensor], numbers: Sequence[int], table: Tensor | None) -> "ExpertWeights":
        rest = iter(tensors)
        weights = cls.__new__(cls)
        weights._banks = tuple(
            next(rest) if length < 0 else tuple(next(rest) for _ in range(length)) or None
            for length in numbers[: len(BANKS)]
        )
        weights._table, weights._layouts = table, tuple(numbers[len(BANKS) :])
        return weights


def _first(bank: Bank) -> Tensor:
    return bank if isinstance(bank, Tensor) else bank[0]


def _check_bank(
    name: str,
    bank: Any,
    dtypes: Sequence[torch.dtype],
    shapes: Sequence[Shape],
    experts: int | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(bank, tuple):
        count = "experts" if experts is None else experts
        check_tensor(name, bank, dtypes, *((count, *shape) for shape in shapes), device=device)
        return
    if experts is not None and len(bank) != experts:
        raise ValueError(f"{name} is a list of {len(bank)} tensors; expected {experts}, one per expert")
    for index, tensor in enumerate(bank):
        check_tensor(f"{name}[{index}]", tensor, dtypes, *shapes, device=device)


def _refuse_private_formats(tensors: Sequence[Tensor]) -> None:
    """A tensor in one of an NPU's tiled formats reports the strides of a plain one."""
    for found in {int(importlib.import_module("torch_npu").get_npu_format(t)) for t in tensors} - _PLAIN_NPU_FORMATS:
        raise ValueError(
            f"w13 or w2 is in NPU format {found} (29 is FRACTAL_NZ); expected ND, as from npu_format_cast(weight, 2)"
        )


def _quantize_bank(bank: Bank) -> tuple[Bank, Bank]:
    """One expert at a time, so that the fp32 temporaries stay small."""
    if not isinstance(bank, Tensor):
        pairs = [quantize_rows(expert) for expert in bank]
        return [values.contiguous() for values, _ in pairs], [scale[:, 0] for _, scale in pairs]
    values = torch.empty(bank.shape, dtype=torch.int8, device=bank.device)
    scales = torch.empty((*bank.shape[:2], 1), dtype=torch.float32, device=bank.device)
    for index, expert in enumerate(bank):
        values[index], scales[index] = quantize_rows(expert)
    return values, scales[..., 0]
