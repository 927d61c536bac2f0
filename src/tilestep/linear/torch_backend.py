"""The norm and the projections in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.formats.inputs import scale_groups
from tilestep.linear.arguments import LinearCall
from tilestep.linear.projection import Projection

_BLOCK = 2**18  # The weights that are widened at a time, so that they stay in a CPU's cache.


@torch.no_grad()
def norm_linear(call: LinearCall) -> None:
    with torch.autocast(call.x.device.type, enabled=False):
        rows = call.x
        if call.residual is not None and call.residual_out is not None:
            rows = torch.add(rows, call.residual, out=call.residual_out.detach())
        if call.norm_weight is not None:
            weight = call.norm_weight.float() + 1 if call.gemma else call.norm_weight.float()
            rows = F.rms_norm(rows.float(), weight.shape, weight, call.eps).to(rows.dtype)
        results = [_project(rows, projection) for projection in call.projections.each] or [rows]
    for out, result in zip(call.outputs, results, strict=True):
        out.detach().copy_(result)


def _project(rows: Tensor, projection: Projection) -> Tensor:
    format, matrix, scales = projection._format, projection._matrix, None
    if format.inputs and len(rows):
        rows, scales = format.inputs.quantize(rows)
        if format.inputs.group_size:
            rows, scales = scale_groups(rows.float(), scales, format.inputs.group_size), None
    spare = rows.new_empty((min(max(_BLOCK // matrix.k, 1), matrix.n), matrix.k), dtype=torch.float32)
    result = spare.new_empty(len(rows), matrix.n)
    if len(rows):
        format.matmul(rows, projection._parts, matrix, result, spare)
    if scales is not None:
        result *= scales
    return result if projection.bias is None else result.add_(projection.bias)
