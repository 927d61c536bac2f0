"""Stringing the MoE's stages together for one device."""

from typing import NamedTuple

import torch

from tilestep._core.sizes import exact
from tilestep._runtime.target import Target
from tilestep.moe.arguments import BlockCall, MoeCall
from tilestep.moe.ascend.stages import AscendPipeline
from tilestep.moe.gpu.stages import GpuPipeline
from tilestep.moe.matvec.stages import add_matvec, takes_matvec
from tilestep.moe.operands import PlannedExperts, Routes, Rows, Strided
from tilestep.moe.stages import MoePipeline


def new_pipeline(target: Target, device: torch.device, static_weights: bool) -> MoePipeline:
    return (AscendPipeline if target.ascend else GpuPipeline)(target, device, static_weights)


class Layer(NamedTuple):
    """A call's routes and experts, as the stages take them."""

    routes: Routes
    routed: PlannedExperts
    shared: PlannedExperts | None

    @classmethod
    def of(cls, call: MoeCall | BlockCall, ids: Strided, top_k: int, target: Target) -> "Layer":
        tokens = call.x.shape[0]
        global_experts = call.weights.num_experts if call.expert_map is None else call.expert_map.shape[0]
        mask, expert_map = Strided.optional(call.active_mask), Strided.optional(call.expert_map)
        return cls(
            Routes(tokens, top_k, ids, mask, expert_map, global_experts),
            PlannedExperts.of(call.weights, call.activation, tokens, top_k, global_experts, target),
            None if call.shared is None else PlannedExperts.of(call.shared, call.activation, tokens, 1, 1, target),
        )


def plan(call: MoeCall, target: Target) -> MoePipeline:
    pipeline = new_pipeline(target, call.x.device, call.static_weights)
    layer = Layer.of(call, Strided.of(call.topk_ids), exact(call.topk_ids.shape[1]), target)
    factors = Strided.of(call.topk_weights), Strided.optional(call.shared_weight)
    if takes_matvec(*layer, target):
        add_matvec(pipeline, call, *layer, *factors)
    else:
        add_experts(pipeline, call, layer, *factors)
    return pipeline


def add_experts(
    pipeline: MoePipeline, call: MoeCall | BlockCall, layer: Layer, topk_weights: Strided, shared_weight: Strided | None
) -> None:
    (routes, routed, shared), x, dtype = layer, Rows.of(call.x), call.x.dtype
    grouping, inputs = pipeline.group(routes, routed, Strided.optional(call.counts), x)
    y, shared_y = pipeline.run_experts(inputs or x, grouping, routed, dtype), None
    if shared is not None:
        if shared.format.inputs != routed.format.inputs:
            inputs = pipeline.inputs_for(shared, x, routes.tokens)
        shared_y = pipeline.run_shared(inputs or x, routes.tokens, shared, dtype)
    shape, out = (routes.tokens, routes.top_k), Rows.of(call.out)
    pipeline.add(
        pipeline.combine_launch(
            y, grouping.route_experts, topk_weights, shape, out, shared_y, routes.mask, shared_weight
        )
    )
