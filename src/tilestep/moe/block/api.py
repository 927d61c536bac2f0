"""The public function for a whole MoE block."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator, register_op, run_traced
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import kernel_target
from tilestep.moe import torch_backend
from tilestep.moe.api import pack_experts, run_packed, unpack_experts
from tilestep.moe.arguments import BlockCall, check_block, check_block_values, check_weight_types
from tilestep.moe.router import torch_backend as torch_router
from tilestep.moe.router.arguments import check_router_type
from tilestep.moe.router.router import Router
from tilestep.moe.weights import ExpertWeights


def moe_block(
    x: Tensor,
    router: Router,
    weights: ExpertWeights,
    *,
    shared: ExpertWeights | None = None,
    shared_gate: Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`route` and then `fused_moe`, in fewer launches: on a GPU, four for up to 16 tokens.

    The shared expert's result is multiplied by sigmoid(x . shared_gate), where `shared_gate` is [hidden] or
    [1, hidden], or by 1 if that is None. `expert_map` has an entry for each of the router's experts. The other
    arguments, and the result, are those of `fused_moe`.
    """
    check_router_type(router)
    check_weight_types(weights, shared)
    result: Any = packed_like(x) if out is None and torch.compiler.is_compiling() else out
    call = BlockCall(
        x, router, weights, shared, shared_gate, activation, swiglu_limit, expert_map, active_mask, counts, result,
        backend, None, static_weights,
    )  # fmt: skip
    return run_traced(_block_op, _OpCall.of(call)) if torch.compiler.is_compiling() else block_operator(call)


def _plan(call: BlockCall) -> Implementation:
    if (target := kernel_target(call.backend, call.x.device)) is None:
        return _run_in_torch
    if not (has_fast_rows(call.x) and has_fast_rows(call.out)):
        return partial(run_packed, block_operator)
    from tilestep.moe.block.launcher import plan

    return plan(call, target)


@torch.no_grad()
def _run_in_torch(call: BlockCall) -> None:
    gate, active = call.shared_gate, call.active_mask if call.padding_mask is None else ~call.padding_mask
    shared_weight = None if gate is None else torch_router.project(call.x, gate.reshape(1, -1)).sigmoid_()
    torch_backend.fused_moe(call.routed(*torch_router.route(call.x, call.router, active), shared_weight))


block_operator = Operator(
    BlockCall,
    check=check_block,
    check_values=check_block_values,
    plan=_plan,
    varying=("x", "active_mask", "padding_mask", "out"),
    outputs={"out": lambda call: packed_like(call.x)},
    mutated=("counts", "out"),
    in_place=("out", "x"),
)


class _OpCall(NamedTuple):
    """A `BlockCall` as a torch op can take it: its plain fields, then `Router._pack`'s, then `pack_experts`'."""

    x: Tensor
    shared_gate: Tensor | None
    activation_name: str
    swiglu_limit: float | None
    expert_map: Tensor | None
    active_mask: Tensor | None
    counts: Tensor | None
    out: Tensor
    backend: str | None
    static_weights: bool
    router_weight: Tensor
    router_bias: Tensor | None
    correction_bias: Tensor | None
    scoring: str
    scale: float
    router_integers: Sequence[int]
    format: str
    tensors: Sequence[Tensor]
    layouts: Sequence[int]
    table: Tensor | None
    shared_format: str
    shared_tensors: Sequence[Tensor]
    shared_layouts: Sequence[int]
    shared_table: Tensor | None

    @staticmethod
    def of(call: BlockCall) -> "_OpCall":
        fields: list[Any] = [*[getattr(call, name) for name in _PLAIN_FIELDS], *call.router._pack()]
        return _OpCall(*fields, *pack_experts(call))

    def run(self) -> None:
        router = Router._unpack(*self[len(_PLAIN_FIELDS) : self._fields.index("format")])
        plain = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        block_operator(BlockCall(router=router, **unpack_experts(self), **plain))


_PLAIN_FIELDS = tuple(name for name in _OpCall._fields if name in BlockCall._fields)
_block_op = register_op("moe_block", _OpCall, ("counts", "out"), _OpCall.run)
