"""The planners of `fused_moe` and `moe_block` describe the call as a `Layer`, and hand that to a regime."""

from collections.abc import Callable
from typing import Any

import torch

from tilestep._core.sizes import exact
from tilestep._runtime.target import Target
from tilestep.moe.arguments import BlockCall, MoeCall
from tilestep.moe.ascend.stages import AscendPipeline
from tilestep.moe.gpu.stages import GpuPipeline, takes_prefill_kernel
from tilestep.moe.operands import Layer, PlannedExperts, Routes, Rows, Strided
from tilestep.moe.regimes.fused import DECODE_TOKENS, plan_batch, plan_decode, plan_prefill
from tilestep.moe.regimes.matvec import plan_matvec, suits_matvec
from tilestep.moe.regimes.unfused import plan_unfused
from tilestep.moe.router.stages import Logits, add_logits, select_launch
from tilestep.moe.stages import MoePipeline
from tilestep.moe.tiles import size_class


def choose_regime(layer: Layer, target: Target) -> Callable[[Any, Layer], None]:
    """Return the first regime that suits the layer. A condition may ask for the size class, not the token count."""
    gpu_block = layer.select is not None and not target.ascend
    regimes = (
        (suits_matvec(layer, target), plan_matvec),
        (gpu_block and size_class(layer.routes.tokens) <= DECODE_TOKENS, plan_decode),
        (gpu_block and takes_prefill_kernel(layer.routed, target), plan_prefill),
        (gpu_block, plan_batch),
    )
    return next((plan for suits, plan in regimes if suits), plan_unfused)


def new_pipeline(target: Target, device: torch.device, static_weights: bool) -> MoePipeline:
    return (AscendPipeline if target.ascend else GpuPipeline)(target, device, static_weights)


def plan_moe(call: MoeCall, target: Target) -> MoePipeline:
    pipeline = new_pipeline(target, call.x.device, call.static_weights)
    layer = _layer_of(call, Strided.of(call.topk_ids), Strided.of(call.topk_weights), call.topk_ids.shape[1], target)
    layer = layer._replace(shared_weight=Strided.optional(call.shared_weight))
    choose_regime(layer, target)(pipeline, layer)
    return pipeline


def plan_block(call: BlockCall, target: Target) -> MoePipeline:
    pipeline = new_pipeline(target, call.x.device, call.static_weights)
    plan_block_from(pipeline, call, Rows.of(call.x))
    return pipeline


def plan_block_from(
    pipeline: MoePipeline,
    call: BlockCall,
    x: Rows,
    logits: Logits | None = None,
    quantized: Rows | None = None,
    shared_weight: Strided | None = None,
) -> None:
    """Add the block's launches for the tokens `x`. An earlier launch may have made those, and any of the last three."""
    target = pipeline.target
    tokens, top_k, padding = call.x.shape[0], call.router.top_k, Strided.optional(call.padding_mask)
    ids, weights = (pipeline.scratch(dtype, tokens * top_k) for dtype in (torch.int32, torch.float32))
    layer = _layer_of(call, Strided(ids, (top_k, 1)), Strided(weights, (top_k, 1)), top_k, target)
    logits = logits or add_logits(pipeline, x, tokens, call.router)
    select = select_launch(pipeline, logits, ids, weights, padding or layer.routes.mask, routed_if=not padding)
    gate = None if shared_weight else call.shared_gate
    layer = layer._replace(x=x, select=select, shared_gate=gate, quantized=quantized, shared_weight=shared_weight)
    choose_regime(layer, target)(pipeline, layer)


def _layer_of(call: MoeCall | BlockCall, ids: Strided, topk_weights: Strided, top_k: int, target: Target) -> Layer:
    tokens, top_k = call.x.shape[0], exact(top_k)
    global_experts = call.weights.num_experts if call.expert_map is None else call.expert_map.shape[0]
    mask, expert_map, counts = map(Strided.optional, (call.active_mask, call.expert_map, call.counts))
    routes = Routes(tokens, top_k, ids, mask, expert_map, global_experts)
    routed = PlannedExperts.of(call.weights, call.activation, tokens, top_k, global_experts, target)
    shared = PlannedExperts.of(call.shared, call.activation, tokens, 1, 1, target) if call.shared else None
    return Layer(Rows.of(call.x), routes, topk_weights, routed, shared, Rows.of(call.out), counts)
