"""The MoE stages in plain PyTorch: route, run the experts, combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.formats.inputs import scale_groups
from tilestep.moe.activations import Activation
from tilestep.moe.arguments import MoeCall
from tilestep.moe.weights import ExpertWeights

# Elements in one block of work: on a CPU the fp32 temporaries then stay in cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**26
_CPU_WEIGHT_BLOCK = 2**20  # At one token, smaller blocks of weights cost a fifth more, in calls.


class Inputs(NamedTuple):
    """Rows as an expert takes them: codes with scales [rows, groups], or floats with None."""

    values: Tensor
    scales: Tensor | None

    @classmethod
    def of(cls, x: Tensor, weights: ExpertWeights, dtype: torch.dtype | None = None) -> "Inputs":
        """`dtype`, if given, is what rows that are not quantised are rounded to."""
        format = weights._format.inputs
        return cls(*format.quantize(x)) if format else cls(x.to(dtype or x.dtype), None)

    def select(self, rows: Tensor) -> "Inputs":
        if self.scales is None:
            return Inputs(self.values.index_select(0, rows), None)
        codes = self.values.view(torch.int8).index_select(0, rows)  # Not every torch can index FP8.
        return Inputs(codes.view(self.values.dtype), self.scales.index_select(0, rows))


@torch.no_grad()
def fused_moe(call: MoeCall) -> None:
    x, weights, activation = call.x, call.weights, call.activation
    experts = local_experts(call.topk_ids, weights.num_experts, call.expert_map, call.active_mask)
    y, counts = run_experts(Inputs.of(x, weights), experts, weights, activation, x.dtype)
    shared = None if call.shared is None else run_shared(x, call.shared, call.active_mask, activation)
    if shared is not None and call.shared_weight is not None:
        factors = call.shared_weight.float().reshape(-1, 1)
        shared = shared * (factors if call.active_mask is None else factors.where(call.active_mask[:, None], 0))
    combine(y, experts >= 0, call.topk_weights, shared, call.out)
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
    inputs: Inputs, experts: Tensor, weights: ExpertWeights, activation: Activation, dtype: torch.dtype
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
            owners, sizes = ordered[first : first + step].unique_consecutive(return_counts=True)
            groups = owners.tolist(), sizes.tolist()
            z = _grouped_matmul(inputs.select(some // top_k), *groups, weights, "w13")
            h = activation.apply(*(half.t() for half in weights._matrix("w13").halves(z.t())))
            y.index_copy_(0, some, _grouped_matmul(Inputs.of(h, weights, dtype), *groups, weights, "w2").to(dtype))
    return y.unflatten(0, experts.shape), counts[1:]


def run_shared(x: Tensor, shared: ExpertWeights, active_mask: Tensor | None, activation: Activation) -> Tensor:
    """The shared expert's result, and zeros for tokens that are not active."""
    experts = local_experts(torch.zeros_like(x[:, :1], dtype=torch.int64), 1, None, active_mask)
    y, _ = run_experts(Inputs.of(x, shared), experts, shared, activation, x.dtype)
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


def _grouped_matmul(
    inputs: Inputs, experts: Sequence[int], sizes: Sequence[int], weights: ExpertWeights, projection: str
) -> Tensor:
    """The product in fp32, [rows, N]. The first `sizes[0]` rows go to `experts[0]`, and so on."""
    format, banks, matrix = weights._format, weights._parts(projection), weights._matrix(projection)
    values, scales = inputs
    if scales is not None and format.inputs and format.inputs.group_size:
        values, scales = scale_groups(values.float(), scales, format.inputs.group_size), None
    block = max((_CPU_WEIGHT_BLOCK if values.is_cpu else _DEVICE_BLOCK) // matrix.k, 1)
    spare = values.new_empty((min(block, matrix.n), matrix.k), dtype=torch.float32)
    result = spare.new_empty(len(values), matrix.n)
    for expert, rows, place in zip(experts, values.split(sizes), result.split(sizes), strict=True):
        format.matmul(rows, [bank[expert] for bank in banks], matrix, place, spare)
    if scales is not None:
        result *= scales
    if (bias := weights._bias(projection)) is not None:
        for expert, place in zip(experts, result.split(sizes), strict=True):
            place += bias[expert]
    return result
