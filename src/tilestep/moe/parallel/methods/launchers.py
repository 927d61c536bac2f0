"""Here each MoE stage is an operator of its own, for the methods that communicate between the stages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.sizes import exact
from tilestep._runtime.launch import pointer
from tilestep._runtime.operator import Operator
from tilestep._runtime.plans import ALIGNMENT
from tilestep._runtime.target import kernel_target
from tilestep.formats.inputs import InputFormat
from tilestep.moe.activations import Activation
from tilestep.moe.launcher import new_pipeline
from tilestep.moe.operands import PlannedExperts, Routes, Rows, Strided
from tilestep.moe.stages import MoePipeline
from tilestep.moe.weights import ExpertWeights


def dense(tensor: Any) -> Any:
    """Return the tensor as `Rows.packed` needs it, copied if it must be. None stays None."""
    if tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def pipeline_for(backend: str, device: torch.device, static_weights: bool = False) -> MoePipeline:
    if (target := kernel_target(backend, device)) is None:
        raise ValueError(f"backend {backend!r} has no kernels")
    return new_pipeline(target, device, static_weights)


class QuantizeCall(NamedTuple):
    x: Tensor
    format: InputFormat
    backend: str
    codes: Any = None
    scales: Any = None


def _plan_quantize(call: QuantizeCall) -> MoePipeline:
    pipeline, hidden = pipeline_for(call.backend, call.x.device), exact(call.x.shape[1])
    out = Rows.packed(call.codes, hidden, call.scales)
    pipeline.quantize(Rows.packed(call.x, hidden), pipeline.one_group(call.x.shape[0]), call.format, out)
    return pipeline


quantize = Operator(
    QuantizeCall,
    plan=_plan_quantize,
    varying=("x", "codes", "scales"),
    outputs={
        "codes": lambda call: call.x.new_empty(call.x.shape, dtype=call.format.dtype),
        "scales": lambda call: call.x.new_empty(
            (len(call.x), call.format.groups(call.x.shape[1])), dtype=torch.float32
        ),
    },
)


class ExpertsCall(NamedTuple):
    inputs: Tensor
    input_scales: Tensor | None
    experts: Tensor  # [rows, slots], with -1 for no route.
    weights: ExpertWeights
    global_experts: int
    activation: Activation
    dtype: torch.dtype
    backend: str
    static_weights: bool
    y: Any = None
    counts: Any = None


def _plan_experts(call: ExpertsCall) -> MoePipeline:
    pipeline, hidden = pipeline_for(call.backend, call.inputs.device, call.static_weights), call.weights.hidden_size
    rows, slots = call.experts.shape[0], exact(call.experts.shape[1])
    experts = PlannedExperts.of(call.weights, call.activation, rows, slots, call.global_experts, pipeline.target)
    grouping, _ = pipeline.group(Routes(rows, slots, Strided.of(call.experts)), experts, Strided.of(call.counts))
    inputs = Rows.packed(call.inputs, hidden, call.input_scales)
    pipeline.run_experts(inputs, grouping, experts, call.dtype, Rows.packed(call.y, hidden))
    return pipeline


run_experts = Operator(
    ExpertsCall,
    plan=_plan_experts,
    varying=("inputs", "input_scales", "experts", "y"),
    outputs={
        "y": lambda call: call.experts.new_empty((*call.experts.shape, call.weights.hidden_size), dtype=call.dtype),
        "counts": lambda call: call.experts.new_empty(call.weights.num_experts, dtype=torch.int64),
    },
)


class CombineCall(NamedTuple):
    y: Tensor
    route_experts: Tensor  # int32, and negative for a route that does not count.
    topk_weights: Tensor
    out: Tensor
    backend: str


def _plan_combine(call: CombineCall) -> MoePipeline:
    pipeline = pipeline_for(call.backend, call.y.device)
    tokens, slots, hidden = call.y.shape[0], exact(call.y.shape[1]), exact(call.y.shape[2])
    y, out, route_experts = (
        Rows.packed(call.y, hidden),
        Rows.packed(call.out, hidden),
        pointer(call.route_experts, True),
    )
    pipeline.add(pipeline.combine_launch(y, route_experts, Strided.of(call.topk_weights), (tokens, slots), out))
    return pipeline


combine = Operator(CombineCall, plan=_plan_combine, varying=("y", "route_experts", "topk_weights", "out"))
