"""The public MoE function."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator, register_op, run_traced
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import kernel_target
from tilestep.moe import torch_backend
from tilestep.moe.arguments import BlockCall, MoeCall, check_moe, check_moe_values, check_weight_types
from tilestep.moe.weights import ExpertWeights


def fused_moe(
    x: Tensor,
    weights: ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    active_mask: Tensor | None = None,
    shared: ExpertWeights | None = None,
    shared_weight: Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Run each token through its experts, and sum the results in route order.

    x is [tokens, hidden]; topk_ids and topk_weights are [tokens, top_k]. With int8 or FP8 weights, activations are
    quantised too. With int8 ones, a token's result has the same bits in any batch.

    A route adds nothing if its id is negative, out of range, or mapped to -1 by `expert_map` (global id to local id).
    A token whose `active_mask` is false gives zeros. `shared` is one more expert, for every active token, whose
    result is multiplied by `shared_weight`, [tokens], or by 1. `activation` is "silu", "gelu", "gelu_tanh", "relu2" or
    "swigluoai", and `swiglu_limit` caps the gate and clamps up. `counts`, int64 [experts], is overwritten with the
    number of routes that each expert served. Returns [tokens, hidden] in x's dtype; `out=x` works in place.

    `static_weights` promises that no kernel which may still be running writes `weights` or `shared`. On a GPU the call
    can then start while the kernel before it ends.
    """
    check_weight_types(weights, shared)
    result: Any = packed_like(x) if out is None and torch.compiler.is_compiling() else out
    call = MoeCall(
        x, weights, topk_ids, topk_weights, expert_map, active_mask, shared, activation, swiglu_limit, counts, result,
        backend, shared_weight, static_weights,
    )  # fmt: skip
    return run_traced(_moe_op, _OpCall.of(call)) if torch.compiler.is_compiling() else moe_operator(call)


def _plan(call: MoeCall) -> Implementation:
    if (target := kernel_target(call.backend, call.x.device)) is None:
        return torch_backend.fused_moe
    if not (has_fast_rows(call.x) and has_fast_rows(call.out)):
        return partial(run_packed, moe_operator)
    from tilestep.moe.launcher import plan

    return plan(call, target)


@torch.no_grad()
def run_packed(operator: Operator[Any], call: MoeCall | BlockCall) -> None:
    """Activations in an odd layout pass through a packed copy, so that a layer needs only one set of kernels."""
    packed = packed_like(call.x).copy_(call.x)
    call.out.detach().copy_(operator(call._replace(x=packed, out=packed)))


moe_operator = Operator(
    MoeCall,
    check=check_moe,
    check_values=check_moe_values,
    plan=_plan,
    varying=("x", "topk_ids", "topk_weights", "active_mask", "shared_weight", "out"),
    outputs={"out": lambda call: packed_like(call.x)},
    mutated=("counts", "out"),
    in_place=("out", "x"),
)


def pack_experts(call: MoeCall | BlockCall) -> tuple[Any, ...]:
    """The routed and the shared experts, as the last eight arguments of a torch op."""
    return *call.weights._pack(), *(("", [], [], None) if call.shared is None else call.shared._pack())


def unpack_experts(op_call: Sequence[Any]) -> dict[str, Any]:
    routed, shared = op_call[-8:-4], op_call[-4:]
    return {"weights": ExpertWeights._unpack(*routed), "shared": ExpertWeights._unpack(*shared) if shared[0] else None}


class _OpCall(NamedTuple):
    """A `MoeCall` as a torch op can take it, with each `ExpertWeights` as its format's key and its tensors."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    active_mask: Tensor | None
    activation_name: str
    swiglu_limit: float | None
    counts: Tensor | None
    out: Tensor
    backend: str | None
    shared_weight: Tensor | None
    static_weights: bool
    format: str
    tensors: Sequence[Tensor]
    layouts: Sequence[int]
    table: Tensor | None
    shared_format: str
    shared_tensors: Sequence[Tensor]
    shared_layouts: Sequence[int]
    shared_table: Tensor | None

    @staticmethod
    def of(call: MoeCall) -> "_OpCall":
        fields: list[Any] = [*[getattr(call, name) for name in _PLAIN_FIELDS], *pack_experts(call)]
        return _OpCall(*fields)

    def run(self) -> None:
        moe_operator(MoeCall(**unpack_experts(self), **{name: getattr(self, name) for name in _PLAIN_FIELDS}))


_PLAIN_FIELDS = tuple(name for name in _OpCall._fields if name in MoeCall._fields)
_moe_op = register_op("fused_moe", _OpCall, ("counts", "out"), _OpCall.run)
