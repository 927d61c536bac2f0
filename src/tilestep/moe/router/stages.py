"""The router takes two launches: a matmul, and the top-k."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2, round_up
from tilestep._runtime.launch import Fixed, Launch, Pointer, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.moe.operands import Rows, Strided, optional_vector
from tilestep.moe.router.arguments import RouteCall
from tilestep.moe.router.kernel_logits import router_logits
from tilestep.moe.router.kernel_select import router_select
from tilestep.moe.router.router import Router
from tilestep.moe.router.tiles import RouterShape, RouterTiles, choose_tiles
from tilestep.moe.tiles import size_class


class Logits(NamedTuple):
    """A router's matmul leaves these partial sums, [splits, tokens, experts]."""

    pointer: Pointer
    splits: int
    tokens: int
    router: Router
    tiles: RouterTiles


def plan(call: RouteCall, target: Target) -> Pipeline:
    pipeline = Pipeline(target, call.x.device)
    logits = add_logits(pipeline, Rows.of(call.x), call.x.shape[0], call.router)
    results = pointer(call.topk_ids), pointer(call.topk_weights)
    pipeline.add(select_launch(pipeline, logits, *results, Strided.optional(call.active_mask)))
    return pipeline


def add_logits(pipeline: Pipeline, x: Rows, tokens: int, router: Router) -> Logits:
    target, weight, experts = pipeline.target, router.weight, router.num_experts
    tiles = choose_tiles(RouterShape.of(router.weight, x.pointer.dtype, size_class(tokens)), target)
    split_size = round_up(ceil_div(x.columns, tiles.splits), tiles.block_k)
    splits = ceil_div(x.columns, split_size)
    logits = pipeline.scratch(torch.float32, splits * tokens * experts)
    args = {
        "x_ptr": x.pointer,
        "x_stride": x.stride_argument,
        "weight_ptr": own_pointer(weight),
        "logits_ptr": logits,
        "num_tokens": tokens,
        "row_stride": _matrix_stride(weight, 0),
        "column_stride": _matrix_stride(weight, 1),
        "NUM_EXPERTS": experts,
        "HIDDEN": x.columns,
        "SPLITS": splits,
        "SPLIT_SIZE": split_size,
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_K": tiles.block_k,
        # For fp32 operands. Three TF32 products have fp32's accuracy, and run on the tensor cores.
        "PRECISION": "tf32x3" if target.has_ptx else "ieee",
        "PDL": target.supports_pdl,
    }
    jobs = ceil_div(tokens, tiles.block_m) * ceil_div(experts, tiles.block_n) * splits
    options: Any = {"matrix": True, "warps": tiles.warps, "stages": tiles.stages, "wait": Wait.BEFORE_TRIGGER}
    pipeline.add(grid_stride_launch(router_logits, jobs, args, target, **options))
    return Logits(logits, splits, tokens, router, tiles)


def select_launch(
    pipeline: Pipeline, logits: Logits, ids: Pointer, weights: Pointer, flags: Strided | None, routed_if: bool = True
) -> Launch:
    """Return the launch that fills contiguous `ids` and `weights`, and routes the tokens whose flag is `routed_if`."""
    router, tiles, (mask, mask_stride) = logits.router, logits.tiles, optional_vector(pipeline, flags, torch.bool)
    group_size = router.num_experts // router._groups
    args = {
        "logits_ptr": logits.pointer,
        **_vector_args("bias", router.bias),
        **_vector_args("correction", router.correction_bias),
        "mask_ptr": mask,
        "mask_stride": mask_stride,
        "routed_if": int(routed_if),
        "ids_ptr": ids,
        "weights_ptr": weights,
        "num_tokens": logits.tokens,
        "scale": router.scale,
        "SPLITS": logits.splits,
        "GROUPS": router._groups,
        "GROUP_SIZE": group_size,
        "TOPK_GROUPS": min(router.topk_groups, router._groups),
        "TOP_K": router.top_k,
        "SOFTMAX": router.scoring == "softmax",
        "RENORMALIZE": router.renormalize,
        "BLOCK_M": tiles.select_rows,
        "GROUPS_BLOCK": next_pow2(router._groups),
        "SIZE_BLOCK": next_pow2(group_size),
        "SLOTS_BLOCK": next_pow2(router.top_k),
        "PDL": pipeline.target.supports_pdl,
    }
    jobs = ceil_div(logits.tokens, tiles.select_rows)
    return grid_stride_launch(
        router_select, jobs, args, pipeline.target, warps=tiles.select_warps, wait=Wait.BEFORE_TRIGGER
    )


def _matrix_stride(matrix: Tensor, axis: int) -> Fixed | int:
    """A stride is compiled in unless it is 0, which Ascend's compiler refuses as a constant of a matmul's operand."""
    stride = stride_of(matrix, axis)
    return Fixed(stride) if stride else 0


def _vector_args(name: str, vector: Tensor | None) -> dict[str, Any]:
    return {f"{name}_ptr": pointer(vector), f"{name.upper()}_STRIDE": stride_of(vector)}
