"""Turning a call of `norm_moe_block` into launches: the norm, and then those of a regime of `moe_block`."""

from typing import Any

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Early, Launch, Wait, own_pointer, stride_of
from tilestep._runtime.target import Target
from tilestep.moe.launcher import new_pipeline, plan_block_from
from tilestep.moe.normed.arguments import NormBlockCall
from tilestep.moe.normed.kernel_norm import router_norm
from tilestep.moe.normed.tiles import LONGEST_ROW, MAX_TOKENS, NormedShape, choose_tiles
from tilestep.moe.operands import Rows, Strided
from tilestep.moe.router import tiles as router_tiles
from tilestep.moe.router.stages import Logits
from tilestep.moe.stages import MoePipeline
from tilestep.moe.tiles import size_class


def plan(call: NormBlockCall, target: Target) -> MoePipeline:
    pipeline, router = new_pipeline(target, call.x.device, call.static_weights), call.router
    tokens, hidden, experts = call.x.shape[0], exact(call.x.shape[1]), router.num_experts
    size, block = size_class(tokens), next_pow2(hidden)
    tiles = choose_tiles(NormedShape(hidden, experts, min(size, 2 * MAX_TOKENS)), target)
    normed, logits, blocks = Rows(pipeline.scratch(call.x.dtype, tokens * hidden), hidden, hidden), None, 1
    if size <= MAX_TOKENS and hidden <= LONGEST_ROW:
        select = router_tiles.choose_tiles(router_tiles.RouterShape.of(router.weight, call.x.dtype, size), target)
        logits = Logits(pipeline.scratch(torch.float32, tokens * experts), 1, tokens, router, select)
        blocks = ceil_div(experts, tiles.router_rows)
    format, gate = (None, None) if logits else (call.weights._format.inputs, call.shared_gate)
    quantized = format and pipeline.quantized_rows(format, tokens, hidden)
    shared_weight = None if gate is None else Strided(pipeline.scratch(torch.float32, tokens), (1,))
    rows = {"x": Rows.of(call.x), "residual": Rows.of(call.residual), "sum": Rows.of(call.residual_out)}
    args: dict[str, Any] = {
        **{f"{name}_ptr": each.pointer for name, each in rows.items()},
        **{f"{name}_stride": each.stride_argument for name, each in rows.items()},
        "norm_weight_ptr": own_pointer(call.norm_weight),
        "weight_ptr": own_pointer(router.weight),
        "normed_ptr": normed.pointer,
        "logits_ptr": logits and logits.pointer,
        "codes_ptr": quantized and quantized.pointer,
        "scales_ptr": quantized and quantized.scales,
        "gate_ptr": own_pointer(gate),
        "shared_weight_ptr": shared_weight and shared_weight.pointer,
        "GATE_STRIDE": stride_of(gate, -1),
        "GROUP_SIZE": min((format and format.group_size) or block, block),
        "NORM_STRIDE": stride_of(call.norm_weight),
        "ROW_STRIDE": stride_of(router.weight),
        "COLUMN_STRIDE": stride_of(router.weight, 1),
        "EPS": float(call.eps),
        "GEMMA": bool(call.gemma),
        "NUM_EXPERTS": experts,
        "HIDDEN": hidden,
        "BLOCK": block,
        "BLOCKS": blocks,
        "BLOCK_N": tiles.router_rows,
        "PDL": target.supports_pdl,
    }
    early = Early(weights=(args["norm_weight_ptr"], args["weight_ptr"], args["gate_ptr"]))
    pipeline.add(Launch(router_norm, (tokens * blocks,), args, tiles.warps, wait=Wait.BEFORE_TRIGGER, early=early))
    plan_block_from(pipeline, call.block(call.x), normed, logits, quantized, shared_weight)
    return pipeline
