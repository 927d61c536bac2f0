"""A slow, literal definition of the add, the norm and the projections. It shares no code with the operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.harness.families.moe.oracle import as_input


def norm_linear(
    x: Tensor,
    projections: Sequence[Any] = (),
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
    swiglu: bool = False,
    gate: Tensor | None = None,
    quantize_inputs: bool = True,
) -> tuple[Tensor, Tensor]:
    """In float64, the projections' results side by side, or with none the norm's. Then the sum."""
    total = x.double() if residual is None else (x.double() + residual.double()).to(x.dtype).double()
    rows = total if gate is None else total / (1 + (-gate.double()).exp())
    if swiglu:
        first, second = total[:, : x.shape[1] // 2], total[:, x.shape[1] // 2 :]
        rows = first / (1 + (-first).exp()) * second
    if norm_weight is not None:
        rows = total / (total.square().mean(1, keepdim=True) + eps).sqrt() * (norm_weight.double() + gemma)
    results = []
    for each in projections:
        weight = each._format.dequantize(each._parts, each._matrix, torch.float64)
        inputs = as_input(rows.to(x.dtype).double(), each, x.dtype, quantize_inputs)
        results.append(inputs @ weight.t() + (0 if each.bias is None else each.bias.double()))
    return torch.cat(results or [rows], 1), total
