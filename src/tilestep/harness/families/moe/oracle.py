"""A slow, literal definition of the MoE. It shares no code with the operator, and changes no argument."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda z: z * torch.sigmoid(z),
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.clamp(min=0) ** 2,
    "swigluoai": lambda z: z * torch.sigmoid(1.702 * z),
}


def _quantized(rows: Tensor, fp8: bool) -> Tensor:
    """What is left of float64 rows after int8 or e4m3. The scaling is in fp32 by definition: it decides the ties."""
    single, largest = rows.float(), 448 if fp8 else 127
    peak = single.abs().amax(1, keepdim=True)
    factor = (largest / peak.double()).float()
    scaled = (single * factor).double()
    # An e4m3 has four significant bits, and no step below 2**-9.
    step = (scaled.frexp().exponent.clamp(min=-5) - 4).double().exp2() if fp8 else 1
    return torch.where(factor.isfinite(), (scaled / step).round() * step, 0) * peak.double() / largest


def as_input(rows: Tensor, weights: Any, dtype: torch.dtype, quantize: bool) -> Tensor:
    if (format := weights._format.inputs) is None or not quantize:
        return rows.to(dtype).double()
    groups = rows.split(format.group_size or rows.shape[1], 1)
    return torch.cat([_quantized(group, format.dtype.is_floating_point) for group in groups], 1)


def _linear(rows: Tensor, weights: Any, projection: str, index: int) -> Tensor:
    """Apply one expert's projection. Float and int8 are spelled out here, and other formats use their `dequantize`."""
    parts, bias = weights._expert(projection, index), getattr(weights, f"{projection}_bias")
    if weights.format in ("float", "int8"):
        matrix = parts[0].double() * (parts[1].double().reshape(-1, 1) if parts[1:] else 1)
    else:
        matrix = weights._format.dequantize(parts, weights._matrix(projection), torch.float64)
    return rows @ matrix.t() + (0 if bias is None else bias[index].double())


def _expert(x: Tensor, weights: Any, index: int, activation: str, limit: float | None, quantize: bool) -> Tensor:
    z, act = _linear(as_input(x.double(), weights, x.dtype, quantize), weights, "w13", index), _ACTIVATIONS[activation]
    if weights.gated:
        gate, up = (z[:, 0::2], z[:, 1::2]) if weights.interleaved else z.chunk(2, 1)
        offset, default_limit = (1, 7) if activation == "swigluoai" else (0, torch.inf)
        limit = default_limit if limit is None else float(limit)
        hidden = act(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + offset)
    else:
        hidden = act(z)
    return _linear(as_input(hidden, weights, x.dtype, quantize), weights, "w2", index).to(x.dtype).double()


def moe(
    x: Tensor,
    weights: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    shared: Any = None,
    swiglu_limit: float | None = None,
    activation: str = "silu",
    shared_weight: Tensor | None = None,
    quantize_inputs: bool = True,
) -> tuple[Tensor, Tensor]:
    """The float64 result and each expert's count. An expert's tokens are multiplied together, to read it once."""
    experts = len(weights.w13)
    local = range(experts) if expert_map is None else expert_map.tolist()
    active = [True] * len(x) if active_mask is None else active_mask.tolist()
    served: list[list[tuple[int, int]]] = [[] for _ in range(experts)]
    for token, ids in enumerate(topk_ids.tolist()):
        for slot, expert in enumerate(ids):
            if active[token] and 0 <= expert < len(local) and 0 <= local[expert] < experts:
                served[local[expert]].append((token, slot))
    out = torch.zeros_like(x, dtype=torch.float64)
    for index, routes in enumerate(served):
        if routes:
            tokens, slots = torch.tensor(routes, device=x.device).t()
            y = _expert(x[tokens], weights, index, activation, swiglu_limit, quantize_inputs)
            out.index_add_(0, tokens, y * topk_weights[tokens, slots, None].double())
    if shared is not None:
        chosen = torch.tensor(active, dtype=torch.bool, device=x.device)
        factors = 1 if shared_weight is None else shared_weight.reshape(-1, 1)[chosen].double()
        out[chosen] += factors * _expert(x[chosen], shared, 0, activation, swiglu_limit, quantize_inputs)
    return out, torch.tensor([len(routes) for routes in served], device=x.device)
