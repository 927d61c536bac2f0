"""Torch modules of the kind that vLLM and the engines derived from it have: their weights, their norms, their cores."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import Layout


class ModuleNorm:
    """A site's `Norm`, from a module that takes x and perhaps a residual."""

    sums_ranks = False

    def __init__(self, module: Any) -> None:
        self._module, self.eps, self.weight = module, module.variance_epsilon, module.weight

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return (self._module(x), x) if residual is None else self._module(x, residual)


def tensors_of(module: Any, name: str, format: WeightFormat) -> list[Tensor]:
    """A weight, as [..., outputs, inputs], and its scales if it has any. Ask at each call: a reload brings new ones."""
    weight = getattr(module, name)
    weight = weight if weight.stride(-1) == 1 else weight.mT
    if format.name == "float":
        return [weight]
    scale = getattr(module, f"{name}_scale_inv", None)
    scale = getattr(module, f"{name}_scale") if scale is None else scale
    if not isinstance(format, Fp8Block):  # There may be one for the whole matrix.
        scale = scale.reshape(*weight.shape[:-2], -1).expand(weight.shape[:-1])
    return [weight, scale]


def experts_of(format: WeightFormat, w13: Sequence[Tensor], w2: Sequence[Tensor]) -> ExpertWeights:
    """Wrap what `tensors_of` gives for two stacks of matrices, or for the two matrices of a single expert."""
    banks = [bank if w2[0].dim() == 3 else bank[None] for pair in zip(w13, w2, strict=True) for bank in pair]
    return ExpertWeights._unchecked(Layout(format), banks)


def some_experts(weights: ExpertWeights, span: slice) -> ExpertWeights:
    return ExpertWeights._unchecked(weights._layout, [bank[span] for bank in weights._banks])


def without_projections(module: Any, *names: str) -> Any:
    """A twin of the module in which these linear layers hand on their input, so that it runs what lies between them."""
    twin = copy.copy(module)
    vars(twin).update(dict.fromkeys(names, lambda x: (x, None)))
    return twin
