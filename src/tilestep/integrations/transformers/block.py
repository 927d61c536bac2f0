"""Running a whole MoE block through `moe_block`. Its tensors are read at each call, so it follows every change."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.experts.storage import StockParameters
from tilestep.integrations.transformers.gradients import without_backward
from tilestep.integrations.transformers.swap import check_swappable
from tilestep.moe.activations import Activation
from tilestep.moe.arguments import activation_dtype
from tilestep.moe.block.api import moe_block
from tilestep.moe.router.router import Router, Rule
from tilestep.moe.weights import ExpertWeights

_CAPTURING = "transformers.utils.output_capturing"


def _softmax_router(gate: Any) -> Router:
    rule = Rule(gate.top_k, "softmax", bool(getattr(gate, "norm_topk_prob", True)), 1, 1, 1.0)
    return Router._unchecked(gate.weight, None, None, rule)


def _grouped_sigmoid_router(gate: Any) -> Router:
    groups = gate.num_group, gate.topk_group
    rule = Rule(gate.top_k, "sigmoid", bool(gate.norm_topk_prob), *groups, float(gate.routed_scaling_factor))
    return Router._unchecked(gate.weight, None, gate.e_score_correction_bias, rule)


class _Family(NamedTuple):
    """How a family's block is made up. Its router is its `gate`, and its routed experts are its `experts`."""

    router: Callable[[Any], Router]
    shared: str | None = None
    shared_gate: str | None = None


_QWEN = _Family(_softmax_router, "shared_expert", "shared_expert_gate")
_FAMILIES = {
    "Qwen3NextSparseMoeBlock": _QWEN,
    "Qwen3_5MoeSparseMoeBlock": _QWEN,
    "Qwen3MoeSparseMoeBlock": _Family(_softmax_router),
    "DeepseekV3MoE": _Family(_grouped_sigmoid_router, "shared_experts"),
}


def is_block(module: nn.Module) -> bool:
    return type(module).__name__ in _FAMILIES and type(module).__module__.startswith("transformers.models.")


def block_forward(module: nn.Module, tally: Tally) -> Callable[..., Tensor]:
    """The block's new forward. A call that it hands back runs the stock one, in which we still serve the experts."""
    check_swappable(module)
    stock, family = type(module), _FAMILIES[type(module).__name__]

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not (reason := _refusal(self, family, hidden_states.device)):
            try:
                return _run(self, family, hidden_states, tally)
            except Unsupported as error:
                reason = str(error)
        tally.hand_back("block", reason)
        return stock.forward(self, hidden_states)

    return forward


def _run(block: Any, family: _Family, hidden_states: Tensor, tally: Tally) -> Tensor:
    experts = block.experts.tilestep
    weights, (name, limit) = experts.weights(block.experts), experts.stock.activation
    mlp = getattr(block, family.shared) if family.shared else None
    gate = getattr(block, family.shared_gate) if family.shared_gate else None
    # PyTorch on a CPU has no launches to save, and would pay for the copy of the shared expert.
    apart = hidden_states.is_cpu and experts.backend in (None, "torch") and mlp and type(mlp.down_proj) is nn.Linear
    shared = _as_expert(mlp) if mlp and not apart else None
    # Under autocast, or with a float32 residual stream, the input need not have the weights' dtype.
    dtype = activation_dtype(weights) or (shared and activation_dtype(shared)) or hidden_states.dtype
    x = hidden_states.reshape(-1, hidden_states.shape[-1]).to(dtype)
    out = moe_block(
        x, family.router(block.gate), weights, shared=shared, shared_gate=gate.weight if gate and shared else None,
        activation=name, swiglu_limit=limit, backend=experts.backend,
    ).to(hidden_states.dtype).view(hidden_states.shape)  # fmt: skip
    if apart:
        out = out + _run_shared(mlp, gate, hidden_states)
    experts.tally.serve("moe")
    tally.serve("block")
    return without_backward(out, hidden_states, *block.parameters()) if torch.is_grad_enabled() else out


def _run_shared(mlp: Any, gate: Any, x: Tensor) -> Tensor:
    y = mlp(x.to(mlp.down_proj.weight.dtype))
    return (y if gate is None else y * gate(x.to(gate.weight.dtype)).sigmoid()).to(x.dtype)


@torch.no_grad()
def _as_expert(mlp: Any) -> ExpertWeights:
    """The kernels need gate and up in one tensor. It is made anew for each call, since a kept one could go stale."""
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    tensors = [torch.cat([gate.weight, up.weight])[None], down.weight[None]]
    if fp8 := hasattr(down, "weight_scale_inv"):
        gate_scale, up_scale, down_scale = (torch.atleast_2d(p.weight_scale_inv.float()) for p in (gate, up, down))
        tensors += [torch.cat([gate_scale, up_scale])[None], down_scale[None]]
    blocks = tuple(down.block_size) if fp8 and down.block_size else None
    scales = ("w13_scale", "w2_scale") if fp8 else ()
    return StockParameters(("w13", "w2"), scales, (), blocks, True, False, False).wrap(tensors)


def _refusal(block: Any, family: _Family, device: torch.device) -> str | None:
    """Why this call needs the block's own modules to run, if it does."""
    mlp = getattr(block, family.shared) if family.shared else None
    own = [block.gate] if mlp is None else [block.gate, mlp]
    if not hasattr(block.experts, "tilestep") or any(type(part).__module__ != type(block).__module__ for part in own):
        return "a part of it has an adapter, or was replaced"
    linears = [] if mlp is None else [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    if len({type(linear) for linear in linears}) > 1 or not all(map(_is_plain_linear, linears)):
        return "its shared expert has an adapter, or is neither float nor FP8"
    if mlp is not None and not _activates_alike(mlp, block.experts):
        return "its shared expert has another activation than the routed ones"
    if family.shared_gate:
        linears.append(getattr(block, family.shared_gate))
        if type(linears[-1]) is not nn.Linear or linears[-1].bias is not None:
            return "its shared expert's gate is not a plain float one"
    if any(type(part.weight) is not nn.Parameter or part.weight.device != device for part in (block.gate, *linears)):
        return "some of its weights are offloaded, sharded or on another device"
    return _watched([block.experts, *own, *linears])


def _is_plain_linear(linear: Any) -> bool:
    kind = type(linear)
    fp8 = kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.")
    return (kind is nn.Linear or fp8) and linear.bias is None


def _activates_alike(mlp: Any, experts: Any) -> bool:
    activation = experts.tilestep.stock.activation
    return type(mlp.act_fn) is type(experts.act_fn) and activation == Activation(activation.name)


def _watched(parts: list[Any]) -> str | None:
    """transformers leaves its own hook on a router for good. That one matters only while logits are being collected."""
    for part in parts:
        if "forward" in part.__dict__:
            return "something has replaced the forward of a part of it, as a device map does"
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if getattr(hook, "__module__", None) != _CAPTURING:
                return "a part of it has a hook"
            if "router_logits" in (sys.modules[_CAPTURING]._active_collector.get() or ()):
                return "router logits are asked for"
    return None
