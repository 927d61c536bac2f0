"""Chaining the MoE stages for one device."""

import torch
from torch import Tensor

from tilestep._core.launch import Operands, Scratch, is_aligned, stride_of
from tilestep._core.operator import Run
from tilestep._core.plans import ALIGNMENT
from tilestep._core.programs import build_program
from tilestep._core.target import Target
from tilestep.moe.calls import FLAT_FIELDS, Moe, flatten
from tilestep.moe.operands import Experts, Routes, Rows, Strided
from tilestep.moe.stages import Chain
from tilestep.moe.stages_ascend import AscendChain
from tilestep.moe.stages_gpu import GpuChain

_NAMES = (*FLAT_FIELDS, "rows", "result")


def plan(call: Moe, out: Tensor, target: Target) -> Run:
    # Activations in an odd layout pass through a packed copy, so that a layer needs one set of kernels.
    packs_x, packs_out = not has_fast_rows(call.x), not has_fast_rows(out)
    chain = build_chain(call, packed(call.x) if packs_x else call.x, packed(out) if packs_out else out, target)
    program, size = build_program(target, chain.launches), chain.scratch.size

    def run(call: Moe, out: Tensor) -> None:
        x = packed(call.x).copy_(call.x.detach()) if packs_x else call.x
        result = packed(out) if packs_out else out
        program(*flatten(call), x, result, x.new_empty(size, dtype=torch.uint8))
        if packs_out:
            out.detach().copy_(result)

    return run


def has_fast_rows(matrix: Tensor) -> bool:
    """Whether `matrix` is what `Rows` describes."""
    size = matrix.element_size()
    aligned_rows = matrix.shape[1] * size % ALIGNMENT != 0 or stride_of(matrix) * size % ALIGNMENT == 0
    return matrix.stride(1) == 1 and is_aligned(matrix) and aligned_rows


def packed(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def new_chain(target: Target, operands: int) -> Chain:
    """For a program whose scratch follows that many operands."""
    return (AscendChain if target.ascend else GpuChain)(target, Scratch(operands))


def build_chain(call: Moe, x: Tensor, out: Tensor, target: Target) -> Chain:
    """The launches of a program over `(*flatten(call), x, out, scratch)`."""
    operands = Operands(_NAMES, (*flatten(call), x, out))
    chain = new_chain(target, len(_NAMES))
    (tokens, top_k), hidden = call.topk_ids.shape, x.shape[1]

    def vector(name: str) -> Strided | None:
        tensor = getattr(call, name)
        return None if tensor is None else Strided.of(operands, name, tensor)

    spread = call.weights.num_experts if call.expert_map is None else len(call.expert_map)
    ids = Strided.of(operands, "topk_ids", call.topk_ids)
    routes = Routes(tokens, top_k, ids, vector("active_mask"), vector("expert_map"), spread)
    experts = Experts.plan(call.weights, operands, "", tokens, top_k, spread, target)
    floats = Rows(operands.required("rows", aligned=True), stride_of(x), hidden)
    any_int8 = any(weights is not None and weights.quantized for weights in (call.weights, call.shared))
    grouping, quantized = chain.group(routes, experts, vector("counts"), floats if any_int8 else None)

    def inputs(experts: Experts) -> Rows:
        return quantized if quantized and experts.weights.quantized else floats

    y = chain.run_experts(inputs(experts), grouping, experts, call.limit, x.dtype)
    shared_y = None
    if call.shared is not None:
        shared = Experts.plan(call.shared, operands, "shared_", tokens, 1, 1, target)
        shared_y = chain.run_shared(inputs(shared), tokens, shared, call.limit, x.dtype)
    result = Rows(operands.required("result", aligned=True), stride_of(out), hidden)
    factors = Strided.of(operands, "topk_weights", call.topk_weights)
    chain.combine(y, grouping.live, factors, (tokens, top_k), result, shared_y, routes.mask)
    return chain
