"""A layout says which tensors make up a layer, and checks that they fit each other."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, Unsupported, check_int
from tilestep.formats.base import Matrix, Part, WeightFormat
from tilestep.moe.weights.banks import check_bank, first_of, tensors_of

PROJECTIONS = ("w13", "w2")
MAX_EXPERTS = 8192
MAX_FEATURES = 2**17  # An int8 dot product of this length still fits int32.
_PLAIN_NPU_FORMATS = {0, 2, 30}  # NCHW, ND and NCDHW.


class Layout(NamedTuple):
    """A layout holds all that a layer's tensors do not say about themselves."""

    format: WeightFormat
    gated: bool = True
    interleaved: bool = False
    biased: bool = False

    def bank_names(self) -> list[str]:  # torch 2.7 cannot trace a NamedTuple's property.
        """Name the layer's tensors, in the order in which `ExpertWeights` holds them."""
        suffixes = [*self.format.suffixes, *["_bias"] * self.biased]
        return [projection + suffix for suffix in suffixes for projection in PROJECTIONS]

    def matrices(self, rows: int, hidden: int) -> tuple[Matrix, Matrix]:
        """Return w13 and w2 as matrices, from the number of rows of each."""
        return Matrix(rows, hidden, self.gated, self.interleaved), Matrix(hidden, rows // 2 if self.gated else rows)

    def check(self, banks: Sequence[Any]) -> None:
        """Raise unless the banks describe one layer."""
        format, (w13, w2) = self.format, banks[:2]
        experts = check_codes(w13, format.code_dtypes)
        codes, halves = first_of(w13), 2 if self.gated else 1
        if self.interleaved and not self.gated:
            raise Unsupported("interleaved is True, but experts that are not gated have no gate rows to interleave")
        rows, hidden = codes.shape[-2:]
        if format.packed:
            check_bank("w2", w2, format.code_dtypes, [("hidden", "words")], experts)
            hidden = first_of(w2).shape[-2]
        check_int("the hidden size of w13", hidden, 1, MAX_FEATURES - 1)
        check_int("the number of rows in w13", rows, halves, halves * (MAX_FEATURES - 1))
        if rows % halves:
            raise Unsupported(f"w13 has {rows} rows; expected gate rows and then as many up rows, or gated=False")
        wanted = (
            [*format.parts(codes, matrix), *[Part(FLOATS, [(matrix.n,)])] * self.biased]
            for matrix in self.matrices(rows, hidden)
        )
        parts = (part for pair in zip(*wanted, strict=True) for part in pair)
        for name, bank, part in zip(self.bank_names(), banks, parts, strict=True):
            if bank is None and name not in PROJECTIONS:
                raise Unsupported(f"{name} is None; with {format.name} weights, expected a tensor")
            check_bank(name, bank, part.dtypes, part.shapes, experts, codes.device)
        if codes.device.type == "npu":
            _refuse_private_formats([tensor for tensor in tensors_of(banks) if isinstance(tensor, Tensor)])


def check_codes(w13: Any, dtypes: Sequence[torch.dtype]) -> int:
    """Check w13, from which all else is told, and return the number of experts."""
    check_bank("w13", w13, dtypes, [("2 * intermediate", "hidden")])
    return check_int(
        "the number of experts in w13", len(w13) if isinstance(w13, tuple) else w13.shape[0], 1, MAX_EXPERTS
    )


def _refuse_private_formats(tensors: Sequence[Tensor]) -> None:
    """A tensor in one of an NPU's tiled formats reports the strides of a plain one."""
    for found in {int(importlib.import_module("torch_npu").get_npu_format(t)) for t in tensors} - _PLAIN_NPU_FORMATS:
        raise Unsupported(
            f"w13 or w2 is in NPU format {found} (29 is FRACTAL_NZ); expected ND, as from npu_format_cast(weight, 2)"
        )
