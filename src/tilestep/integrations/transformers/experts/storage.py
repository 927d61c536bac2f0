"""The two ways in which an experts module holds its weights: as transformers made them, or as we did."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tilestep._core.checks import FLOATS
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import PROJECTIONS, Layout

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # By their size in bytes.


@dataclass(frozen=True)
class StockParameters:
    """The module's own parameters, by name. Each tuple of names is empty, or has w13's and then w2's."""

    projections: tuple[str, str]
    scales: tuple[str, ...]
    biases: tuple[str, ...]
    block_shape: tuple[int, ...] | None
    gated: bool
    interleaved: bool
    transposed: bool

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.projections, *self.scales, *self.biases)

    def of(self, module: nn.Module) -> ExpertWeights:
        return self.wrap([getattr(module, name) for name in self.names])

    def wrap(self, tensors: Sequence[Tensor]) -> ExpertWeights:
        """From the tensors of `names`. The weights themselves are never copied."""
        w13, w2 = [codes.detach().mT if self.transposed else codes for codes in tensors[:2]]
        scales = [self._scales(tensors[2], w13), self._scales(tensors[3], w2)] if self.scales else []
        w13_bias, w2_bias = tensors[-2:] if self.biases else (None, None)
        return ExpertWeights(
            w13, w2, *scales, block_shape=self.block_shape, w13_bias=w13_bias, w2_bias=w2_bias, gated=self.gated,
            interleaved=self.interleaved,
        )  # fmt: skip

    def converts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `wrap` makes new scales, which would not see a change to the module's."""
        return bool(self.scales) and (self.block_shape is None or tensors[2].dtype not in FLOATS)

    def _scales(self, scales: Tensor, codes: Tensor) -> Tensor:
        scales = scales if scales.dtype in FLOATS else scales.float()  # Powers of two may be stored as e8m0.
        if self.block_shape is not None:
            return scales
        # There is one scale for a whole projection, or one for gate and one for up. We take one for each row.
        scales = scales.reshape(len(scales), -1)
        return scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


@dataclass(frozen=True)
class OwnBuffers:
    """Quantised or sharded weights that have taken the parameters' place.

    FP8 codes and all scales are held as integers, so that casting the model to another float type leaves them alone.
    """

    layout: Layout
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype | None, ...]  # What each buffer's bits stand for, or None if a cast may change it.
    label: str  # The name of an empty buffer, which tells the format to whoever loads a state dict.

    @classmethod
    def install(cls, module: nn.Module, weights: ExpertWeights, label: str) -> "OwnBuffers":
        """Free the module's parameters, and give it these weights. This allocates nothing."""
        for name, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(module, name)
        names, dtypes = [], []
        for name, bank in weights._named().items():
            fixed = weights.quantized and not name.endswith("_bias")
            names.append(f"{name}_bits" if fixed and name not in PROJECTIONS else name)
            dtypes.append(bank.dtype if fixed else None)
            module.register_buffer(names[-1], bank.view(_INTEGERS[bank.element_size()]) if fixed else bank.detach())
        module.register_buffer(label, torch.empty(0, dtype=torch.uint8, device=weights.device))
        return cls(weights._layout, tuple(names), tuple(dtypes), label)

    def wrap(self, tensors: Sequence[Tensor]) -> ExpertWeights:
        banks = [
            tensor if dtype is None else tensor.view(dtype) for tensor, dtype in zip(tensors, self.dtypes, strict=True)
        ]
        return ExpertWeights._of(self.layout, banks)

    def converts(self, tensors: Sequence[Tensor]) -> bool:
        return False
