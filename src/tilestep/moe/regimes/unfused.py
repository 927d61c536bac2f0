"""This regime gives each stage a launch of its own. It serves any layer on any target."""

from tilestep._runtime.pipeline import grid_stride_launch
from tilestep.moe.operands import Layer
from tilestep.moe.router.kernel_logits import shared_gate
from tilestep.moe.stages import MoePipeline


def plan_unfused(pipeline: MoePipeline, layer: Layer) -> None:
    layer = layer.with_gate_scratch(pipeline)
    x, tokens, routed, shared = layer.x, layer.routes.tokens, layer.routed, layer.shared
    if layer.select:
        pipeline.add(layer.select)
    if layer.shared_gate is not None:
        pipeline.add(grid_stride_launch(shared_gate, tokens, layer.gate_args(), pipeline.target))
    grouping, quantized = pipeline.group(layer.routes, routed, layer.counts, x)
    inputs = quantized or x
    y = pipeline.run_experts(inputs, grouping, routed, x.pointer.dtype)
    if shared and shared.format.inputs != routed.format.inputs:
        inputs = pipeline.inputs_for(shared, x, tokens)
    shared_y = pipeline.run_shared(inputs, tokens, shared, x.pointer.dtype) if shared else None
    pipeline.add(pipeline.final_launch(layer, grouping, y, shared_y))
