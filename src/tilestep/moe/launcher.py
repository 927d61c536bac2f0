"""Stringing the MoE's stages together for one device."""

import torch

from tilestep._core.sizes import exact
from tilestep._runtime.target import Target
from tilestep.moe.arguments import MoeCall
from tilestep.moe.ascend.stages import AscendPipeline
from tilestep.moe.gpu.stages import GpuPipeline
from tilestep.moe.operands import PlannedExperts, Routes, Rows, Strided
from tilestep.moe.stages import MoePipeline


def new_pipeline(target: Target, device: torch.device) -> MoePipeline:
    return (AscendPipeline if target.ascend else GpuPipeline)(target, device)


def plan(call: MoeCall, target: Target) -> MoePipeline:
    pipeline, x, dtype = new_pipeline(target, call.x.device), Rows.of(call.x), call.x.dtype
    tokens, top_k = call.topk_ids.shape[0], exact(call.topk_ids.shape[1])
    global_experts = call.weights.num_experts if call.expert_map is None else call.expert_map.shape[0]
    mask, expert_map = Strided.optional(call.active_mask), Strided.optional(call.expert_map)
    routes = Routes(tokens, top_k, Strided.of(call.topk_ids), mask, expert_map, global_experts)
    routed = PlannedExperts.of(call.weights, call.activation, tokens, top_k, global_experts, target)
    shared = None if call.shared is None else PlannedExperts.of(call.shared, call.activation, tokens, 1, 1, target)

    grouping, inputs = pipeline.group(routes, routed, Strided.optional(call.counts), x)
    y, shared_y = pipeline.run_experts(inputs or x, grouping, routed, dtype), None
    if shared is not None:
        if shared.format.inputs != routed.format.inputs:
            inputs = pipeline.inputs_for(shared, x, tokens)
        shared_y = pipeline.run_shared(inputs or x, tokens, shared, dtype)
    topk_weights, out, factor = Strided.of(call.topk_weights), Rows.of(call.out), Strided.optional(call.shared_weight)
    pipeline.combine(y, grouping.route_experts, topk_weights, (tokens, top_k), out, shared_y, mask, factor)
    return pipeline
