"""Stringing a whole block together: the router's stages, and then the experts'."""

import torch

from tilestep._core.intmath import next_pow2
from tilestep._runtime.launch import Launch, is_aligned, pointer, stride_of
from tilestep._runtime.pipeline import grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.moe.arguments import BlockCall
from tilestep.moe.block.gpu_stages import add_fused_experts
from tilestep.moe.gpu.stages import GpuPipeline
from tilestep.moe.launcher import Layer, add_experts, new_pipeline
from tilestep.moe.matvec.stages import add_matvec, takes_matvec
from tilestep.moe.operands import Rows, Strided
from tilestep.moe.router.kernel_logits import shared_gate
from tilestep.moe.router.stages import multiply, select_launch
from tilestep.moe.stages import MoePipeline


def plan(call: BlockCall, target: Target) -> MoePipeline:
    pipeline = new_pipeline(target, call.x.device, call.static_weights)
    tokens, top_k = call.x.shape[0], call.router.top_k
    ids, topk_weights = (
        Strided(pipeline.scratch(dtype, tokens * top_k), (top_k, 1)) for dtype in (torch.int32, torch.float32)
    )
    layer = Layer.of(call, ids, top_k, target)
    logits = multiply(pipeline, Rows.of(call.x), tokens, call.router)
    padding = Strided.optional(call.padding_mask)
    select = select_launch(
        pipeline, logits, ids.pointer, topk_weights.pointer, padding or layer.routes.mask, not padding
    )
    if takes_matvec(*layer, target):
        pipeline.add(select, writes=[ids.pointer])
        add_matvec(pipeline, call, *layer, topk_weights, None, call.shared_gate)
        return pipeline
    shared_weight = None if call.shared_gate is None else Strided(pipeline.scratch(torch.float32, tokens), (1,))
    gate = shared_weight and _gate_launch(call, shared_weight, target)
    if isinstance(pipeline, GpuPipeline):
        add_fused_experts(pipeline, call, layer, topk_weights, shared_weight, select, gate)
    else:
        for launch in filter(None, (select, gate)):
            pipeline.add(launch)
        add_experts(pipeline, call, layer, topk_weights, shared_weight)
    return pipeline


def _gate_launch(call: BlockCall, shared_weight: Strided, target: Target) -> Launch:
    x = Rows.of(call.x)
    args = {
        "x_ptr": x.pointer,
        "x_stride": x.stride_argument,
        "gate_ptr": pointer(call.shared_gate, is_aligned(call.shared_gate)),
        "shared_weight_ptr": shared_weight.pointer,
        "GATE_STRIDE": stride_of(call.shared_gate, -1),
        "HIDDEN": x.columns,
        "GATE_BLOCK": min(next_pow2(x.columns), 2048),
    }
    return grid_stride_launch(shared_gate, call.x.shape[0], args, target)
