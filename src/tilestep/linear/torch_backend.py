"""The norm and the projections in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.formats.base import RowGroup
from tilestep.linear.arguments import LinearCall
from tilestep.linear.projection import Projection


@torch.no_grad()
def norm_linear(call: LinearCall) -> None:
    rows = inputs_of(call)
    results = [_project(rows, projection) for projection in call.projections.each] or [rows]
    for out, result in zip(call.outputs, results, strict=True):
        out.detach().copy_(result)


def inputs_of(call: LinearCall) -> Tensor:
    """Store any sum, and return what is to be projected."""
    rows = call.x
    if call.gate is not None:
        rows = (rows.float() * call.gate.float().sigmoid()).to(rows.dtype)
    if call.swiglu:
        gate, up = rows.float().chunk(2, 1)
        rows = (F.silu(gate) * up).to(rows.dtype)
    if call.residual is not None and call.residual_out is not None:
        rows = torch.add(rows, call.residual, out=call.residual_out.detach())
    if call.norm_weight is not None:
        weight = call.norm_weight.float() + 1 if call.gemma else call.norm_weight.float()
        rows = F.rms_norm(rows.float(), weight.shape, weight, call.eps).to(rows.dtype)
    return rows


def _project(rows: Tensor, projection: Projection) -> Tensor:
    format, matrix, scales = projection._format, projection._matrix, None
    if not (count := rows.shape[0]):
        return rows.new_empty(0, matrix.n)
    if format.inputs:
        rows, scales = format.inputs.quantize(rows)
    return format.grouped_matmul(rows, scales, [RowGroup(count, projection._parts, projection.bias)], matrix)
