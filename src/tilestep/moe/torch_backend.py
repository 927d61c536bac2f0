"""These are the MoE's stages in plain PyTorch: route, run the experts, combine."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.formats.base import RowGroup
from tilestep.moe.activations import Activation
from tilestep.moe.arguments import MoeCall
from tilestep.moe.weights import ExpertWeights

# Elements in one block of work: on a CPU the fp32 temporaries then stay in cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**26


class Inputs(NamedTuple):
    """An expert takes its rows as codes with scales [rows, groups], or floats with None."""

    values: Tensor
    scales: Tensor | None

    @classmethod
    def of(cls, x: Tensor, weights: ExpertWeights, dtype: torch.dtype | None = None) -> "Inputs":
        """`dtype`, if given, is what rows that are not quantised are rounded to."""
        format = weights._format.inputs
        return cls(*format.quantize(x)) if format else cls(x.to(dtype or x.dtype), None)

    def repeated(self, count: int) -> "Inputs":
        """Return `count` copies of a single row."""
        return Inputs(self.values.expand(count, -1).contiguous(), self.scales)

    def select(self, rows: Tensor) -> "Inputs":
        if self.scales is None:
            return Inputs(self.values.index_select(0, rows), None)
        codes = self.values.view(torch.int8).index_select(0, rows)  # Not every torch can index FP8.
        return Inputs(codes.view(self.values.dtype), self.scales.index_select(0, rows))


@torch.no_grad()
def fused_moe(call: MoeCall) -> None:
    x, weights, activation, ids = call.x, call.weights, call.activation, call.topk_ids
    live = None
    if call.expert_map is not None or call.active_mask is not None or not _all_below(ids, weights.num_experts):
        ids = local_experts(ids, weights.num_experts, call.expert_map, call.active_mask)
        live = ids >= 0
    y = run_experts(Inputs.of(x, weights), ids, weights, activation, x.dtype)
    shared = None if call.shared is None else run_shared(x, call.shared, call.active_mask, activation)
    if shared is not None and call.shared_weight is not None:
        factors = call.shared_weight.float().reshape(-1, 1)
        shared = shared * (factors if call.active_mask is None else factors.where(call.active_mask[:, None], 0))
    combine(y, live, call.topk_weights, shared, call.out)
    if call.counts is not None:
        call.counts.copy_(count_routes(ids, weights.num_experts))


def _all_below(ids: Tensor, experts: int) -> bool:
    return all(0 <= expert < experts for row in ids.tolist() for expert in row)


def local_experts(ids: Tensor, experts: int, expert_map: Tensor | None, active_mask: Tensor | None) -> Tensor:
    """Return each route's expert as int64, or -1."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.nn.functional.pad(expert_map.long(), (0, 1), value=-1)[torch.where(known, ids, -1)]
    live = (ids >= 0) & (ids < experts)
    return torch.where(live if active_mask is None else live & active_mask[:, None], ids, -1)


def count_routes(experts: Tensor, count: int) -> Tensor:
    return torch.bincount(experts.flatten() + 1, minlength=count + 1)[1:]


def run_experts(
    inputs: Inputs, experts: Tensor, weights: ExpertWeights, activation: Activation, dtype: torch.dtype
) -> Tensor:
    """Return each route's result, [rows, top_k, hidden], and undefined where its expert is -1.

    The routes are grouped in Python, since a decode step would notice every small tensor operation.
    """
    (tokens, top_k), hidden, device = experts.shape, weights.hidden_size, experts.device
    owners = list(chain.from_iterable(experts.tolist()))
    routes = sorted([route for route, expert in enumerate(owners) if expert >= 0], key=owners.__getitem__)
    if tokens == 1 and len(routes) == top_k:  # They all read the one row, and need no grouping.
        return _through_experts(inputs.repeated(top_k), owners, [1] * top_k, weights, activation, dtype)[None]
    y = torch.empty((tokens * top_k, hidden), dtype=dtype, device=device)
    block = _CPU_BLOCK if experts.is_cpu else _DEVICE_BLOCK
    step = max(block // max(hidden, 2 * weights.intermediate_size), 256)
    for first in range(0, len(routes), step):
        some = routes[first : first + step]
        sizes, places = Counter(map(owners.__getitem__, some)), torch.tensor(some, device=device)
        rows = inputs.select(places // top_k)
        y.index_copy_(0, places, _through_experts(rows, [*sizes], [*sizes.values()], weights, activation, dtype))
    return y.view(tokens, top_k, hidden)


def run_shared(x: Tensor, shared: ExpertWeights, active_mask: Tensor | None, activation: Activation) -> Tensor:
    """Return the shared expert's result, and zeros for tokens that are not active."""
    experts = x.new_zeros((x.shape[0], 1), dtype=torch.int64)
    if active_mask is not None:
        experts = local_experts(experts, 1, None, active_mask)
    y = run_experts(Inputs.of(x, shared), experts, shared, activation, x.dtype)[:, 0]
    return y if active_mask is None else y.masked_fill_(experts < 0, 0)


def combine(y: Tensor, live: Tensor | None, topk_weights: Tensor, shared: Tensor | None, out: Tensor) -> None:
    """Sum y, [tokens, top_k, hidden], in route order and in fp32. `live` is None if every route counts."""
    tokens, top_k, hidden = y.shape
    step = max((_CPU_BLOCK if y.is_cpu else _DEVICE_BLOCK) // (top_k * hidden), 1)
    if tokens > step:
        for first in range(0, tokens, step):
            some = slice(first, first + step)
            own_live, own_shared = (None if part is None else part[some] for part in (live, shared))
            combine(y[some], own_live, topk_weights[some], own_shared, out[some])
        return
    terms = y * topk_weights.float().unsqueeze(2)
    if live is not None:
        terms[(~live).nonzero(as_tuple=True)] = 0
    total = terms.new_zeros(tokens, hidden)
    for term in terms.unbind(1):
        total.add_(term)
    out.copy_(total if shared is None else total.add_(shared))


def _through_experts(
    inputs: Inputs,
    experts: Sequence[int],
    sizes: list[int],
    weights: ExpertWeights,
    activation: Activation,
    dtype: torch.dtype,
) -> Tensor:
    """The first `sizes[0]` rows go through `experts[0]`, and so on."""
    z = _grouped_matmul(inputs, experts, sizes, weights, "w13")
    h = activation.apply(*weights._matrix("w13").halves(z, 1))
    return _grouped_matmul(Inputs.of(h, weights, dtype), experts, sizes, weights, "w2").to(dtype)


def _grouped_matmul(
    inputs: Inputs, experts: Sequence[int], sizes: list[int], weights: ExpertWeights, projection: str
) -> Tensor:
    banks, bias = weights._parts(projection), weights._bias(projection)
    groups = [
        RowGroup(size, [bank[expert] for bank in banks], None if bias is None else bias[expert])
        for expert, size in zip(experts, sizes, strict=True)
    ]
    return weights._format.grouped_matmul(*inputs, groups, weights._matrix(projection))
