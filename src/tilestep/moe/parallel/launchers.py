"""Each MoE stage as a kernel program of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep._core.launch import Operands, is_aligned
from tilestep._core.plans import PlanCache
from tilestep._core.programs import build_program
from tilestep._core.target import kernel_target
from tilestep.moe.calls import WEIGHT_FIELDS
from tilestep.moe.launchers import new_chain
from tilestep.moe.operands import Experts, Routes, Rows, Strided
from tilestep.moe.pytorch import Inputs
from tilestep.moe.stages import Chain
from tilestep.moe.weights import ExpertWeights

_plans: PlanCache[tuple[Callable[..., None], int]] = PlanCache()


def run_chain(
    build: Callable[[Chain, Operands], None], named: Mapping[str, Any], device: torch.device, backend: str
) -> None:
    """Run the stages that `build` adds. `named` holds their tensors, and whatever else `build` depends on."""
    values = tuple(named.values())

    def plan() -> tuple[Callable[..., None], int]:
        target = kernel_target(backend, device)
        if target is None:
            raise ValueError(f"backend {backend!r} has no kernels")
        chain = new_chain(target, len(values))
        build(chain, Operands(tuple(named), values))
        return build_program(target, chain.launches), max(chain.scratch.size, 128)

    (program, size), _ = _plans.find((build.__code__, backend, *values), plan)
    program(*values, torch.empty(size, dtype=torch.uint8, device=device))


def weight_operands(weights: ExpertWeights | None, prefix: str = "") -> dict[str, Any]:
    return (
        {}
        if weights is None
        else {prefix + name: value for name, value in zip(WEIGHT_FIELDS, weights._operands(), strict=True)}
    )


def dense(tensor: Tensor) -> Tensor:
    return (
        tensor if tensor.is_contiguous() and is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    )


def dense_rows(operands: Operands, name: str, columns: int, scales: str | None = None) -> Rows:
    return Rows(
        operands.required(name, aligned=True), columns, columns, operands.pointer(scales, True) if scales else None
    )


def quantize(x: Tensor, backend: str) -> Inputs:
    tokens, hidden = x.shape
    result = Inputs(x.new_empty(x.shape, dtype=torch.int8), x.new_empty((tokens, 1), dtype=torch.float32))

    def build(chain: Chain, operands: Operands) -> None:
        rows, out = dense_rows(operands, "x", hidden), dense_rows(operands, "values", hidden, "scales")
        chain.quantize(rows, chain.one_group(tokens), out)

    run_chain(build, {"x": dense(x), **result._asdict()}, x.device, backend)
    return result


def run_experts(
    inputs: Inputs, experts: Tensor, weights: ExpertWeights, spread: int, limit: float, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    (rows, slots), hidden = experts.shape, weights.hidden_size
    y, counts = (
        experts.new_empty((rows, slots, hidden), dtype=dtype),
        experts.new_empty(weights.num_experts, dtype=torch.int64),
    )

    def build(chain: Chain, operands: Operands) -> None:
        local = Experts.plan(weights, operands, "", rows, slots, spread, chain.target)
        routes = Routes(rows, slots, Strided.of(operands, "experts", experts))
        grouping, _ = chain.group(routes, local, Strided.of(operands, "counts", counts))
        given = dense_rows(operands, "values", hidden, "scales")
        chain.run_experts(given, grouping, local, limit, dtype, dense_rows(operands, "y", hidden))

    named = {"values": dense(inputs.values), "scales": None if inputs.scales is None else dense(inputs.scales)}
    named.update(experts=experts, y=y, counts=counts)
    run_chain(build, {**named, **weight_operands(weights), "settings": (spread, limit)}, y.device, backend)
    return y, counts


def combine(y: Tensor, live: Tensor, factors: Tensor, out: Tensor, backend: str) -> None:
    """`live` is int32, and negative for a route that does not count."""
    tokens, slots, hidden = y.shape

    def build(chain: Chain, operands: Operands) -> None:
        weights = Strided.of(operands, "factors", factors)
        results, total = dense_rows(operands, "y", hidden), dense_rows(operands, "out", hidden)
        chain.combine(results, operands.required("live", True), weights, (tokens, slots), total)

    run_chain(build, {"y": dense(y), "live": dense(live), "factors": factors, "out": out}, y.device, backend)
