"""The MoE stages in plain PyTorch: route, run the experts, combine."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.moe.calls import Moe
from tilestep.moe.quantize import quantize_rows
from tilestep.moe.weights import Bank, ExpertWeights

# Sums of this many int8 products stay within 2**24, where fp32 is exact.
_EXACT_TERMS = 1024
# Elements in one block of work: on a CPU the fp32 temporaries then stay in cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**26
_CPU_WEIGHT_BLOCK = 2**20  # At one token, smaller ones cost a fifth more in calls.
_FEW_ROWS = 32


class Inputs(NamedTuple):
    """Rows as an expert takes them: int8 with scales [rows, 1], or floats with None."""

    values: Tensor
    scales: Tensor | None

    @classmethod
    def of(cls, x: Tensor, quantized: bool) -> "Inputs":
        return cls(*quantize_rows(x)) if quantized else cls(x, None)


@torch.no_grad()
def fused_moe(call: Moe, out: Tensor) -> None:
    x, weights = call.x, call.weights
    experts = local_experts(call.topk_ids, weights.num_experts, call.expert_map, call.active_mask)
    y, counts = run_experts(Inputs.of(x, weights.quantized), experts, weights, call.limit, x.dtype)
    shared = None if call.shared is None else run_shared(x, call.shared, call.active_mask, call.limit)
    combine(y, experts >= 0, call.topk_weights, shared, out)
    if call.counts is not None:
        call.counts.copy_(counts)


def local_experts(ids: Tensor, experts: int, expert_map: Tensor | None, active_mask: Tensor | None) -> Tensor:
    """Each route's expert as int64, or -1."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.nn.functional.pad(expert_map.long(), (0, 1), value=-1)[torch.where(known, ids, -1)]
    live = (ids >= 0) & (ids < experts)
    return torch.where(live if active_mask is None else live & active_mask[:, None], ids, -1)


def run_experts(
    inputs: Inputs, experts: Tensor, weights: ExpertWeights, limit: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each route's result, [rows, top_k, hidden] and undefined where its expert is -1, and each expert's count."""
    top_k = experts.shape[1]
    ordered, routes = experts.flatten().sort(stable=True)
    counts = torch.bincount(ordered + 1, minlength=weights.num_experts + 1)
    y = torch.empty((len(routes), weights.hidden_size), dtype=dtype, device=routes.device)
    block = _CPU_BLOCK if routes.is_cpu else _DEVICE_BLOCK
    step = max(block // max(weights.hidden_size, 2 * weights.intermediate_size), 256)
    with torch.autocast(routes.device.type, enabled=False):
        for first in range(int(counts[0]), len(routes), step):
            some = routes[first : first + step]
            rows = some // top_k
            owners, sizes = ordered[first : first + step].unique_consecutive(return_counts=True)
            groups = _Groups(owners.tolist(), sizes.tolist())
            gathered = Inputs(*(None if part is None else part.index_select(0, rows) for part in inputs))  # type: ignore[arg-type]
            h = _swiglu(_grouped_matmul(gathered, groups, weights.w13, weights.w13_scale), limit)
            hidden = Inputs.of(h if weights.quantized else h.to(dtype), weights.quantized)
            y.index_copy_(0, some, _grouped_matmul(hidden, groups, weights.w2, weights.w2_scale).to(dtype))
    return y.unflatten(0, experts.shape), counts[1:]


def run_shared(x: Tensor, shared: ExpertWeights, active_mask: Tensor | None, limit: float) -> Tensor:
    """The shared expert's result, and zeros for tokens that are not active."""
    experts = local_experts(torch.zeros_like(x[:, :1], dtype=torch.int64), 1, None, active_mask)
    y, _ = run_experts(Inputs.of(x, shared.quantized), experts, shared, limit, x.dtype)
    return y[:, 0].masked_fill_(experts < 0, 0)


def combine(y: Tensor, live: Tensor, topk_weights: Tensor, shared: Tensor | None, out: Tensor) -> None:
    """Sum y, [tokens, top_k, hidden], in route order and in fp32. Rows of y that are not `live` are overwritten."""
    y[(~live).nonzero(as_tuple=True)] = 0
    factors = torch.where(live, topk_weights.float(), 0)[..., None]
    step = max((_CPU_BLOCK if y.is_cpu else _DEVICE_BLOCK) // (y.shape[1] * y.shape[2]), 1)
    for first in range(0, len(y), step):
        some = slice(first, first + step)
        total = torch.zeros_like(y[some, 0], dtype=torch.float32)
        for term in y[some].float().mul_(factors[some]).unbind(1):
            total += term
        out[some] = total if shared is None else total.add_(shared[some])


class _Groups(NamedTuple):
    """Runs of rows that share an expert."""

    experts: list[int]
    sizes: list[int]


def _grouped_matmul(inputs: Inputs, groups: _Groups, bank: Bank, scales: Bank | None) -> Tensor:
    """fp32 [rows, the bank's rows]."""
    features, depth = bank[0].shape
    # Weights are widened a block at a time, into one buffer that stays in cache.
    step = max((_CPU_WEIGHT_BLOCK if inputs.values.is_cpu else _DEVICE_BLOCK) // depth, 1)
    wide = inputs.values.new_empty((min(step, features), depth), dtype=torch.float32)
    result = wide.new_empty(len(inputs.values), features)
    parts = zip(groups.experts, inputs.values.split(groups.sizes), result.split(groups.sizes), strict=True)
    for expert, rows, place in parts:
        if scales is None:
            _widened_matmul(rows, bank[expert], wide, place)
        else:
            torch.mul(_int8_matmul(rows, bank[expert], wide, place), scales[expert].flatten().float(), out=place)
    return result if inputs.scales is None else result.mul_(inputs.scales)


@cache
def _has_int8_dot() -> bool:
    """Without VNNI, `torch._int_mm` is several times slower than an fp32 matmul of the widened operands."""
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.cpu, "_is_vnni_supported", bool)())


def _int8_matmul(rows: Tensor, weight: Tensor, wide: Tensor, spare: Tensor) -> Tensor:
    """Exact, as int32 or in `spare`."""
    if rows.is_cpu and _has_int8_dot() and weight.is_contiguous() and min(weight.shape) > 1:
        return torch._int_mm(rows, weight.t())
    if weight.shape[1] <= _EXACT_TERMS:
        return _widened_matmul(rows, weight, wide, spare)
    total = torch.zeros_like(spare, dtype=torch.int32)
    for some_rows, some_weight, room in zip(
        *(part.split(_EXACT_TERMS, 1) for part in (rows, weight, wide)), strict=True
    ):
        total += _widened_matmul(some_rows, some_weight, room, spare).int()
    return total


def _widened_matmul(rows: Tensor, weight: Tensor, wide: Tensor, out: Tensor) -> Tensor:
    rows = rows.float()
    whole = len(weight) == len(wide)
    for part, place in [(weight, out)] if whole else zip(weight.split(len(wide)), out.split(len(wide), 1), strict=True):
        widened = (wide if len(part) == len(wide) else wide[: len(part)]).copy_(part)
        if 1 < len(rows) <= _FEW_ROWS:  # With the weights on the left this took 0.6 of the time, on AVX2.
            place.copy_(torch.mm(widened, rows.t()).t())
        else:
            torch.mm(rows, widened.t(), out=place)
    return out


def _swiglu(z: Tensor, limit: float) -> Tensor:
    gate, up = z.chunk(2, 1)
    if limit != math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    # Spelled out, since PyTorch's silu rounds the tail of its vectorised loop differently from the rest.
    return gate.div(gate.neg().exp_().add_(1)).mul_(up)
