"""Turning a delta-rule update into launches of Ascend's kernels."""

from dataclasses import replace
from typing import Any

import torch

from tilestep._core.intmath import floor_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Fixed, Launch, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.recurrent.conv.arguments import Update
from tilestep.recurrent.conv.ascend.launcher import launch_of
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.ascend.kernel_update import ascend_delta_gather, ascend_delta_update
from tilestep.recurrent.gated_delta.tiles import block_of


def plan(call: DeltaCall, target: Target) -> Pipeline:
    """Plan the gather, the conv and the update. Both layouts are compiled, so no later slice compiles while serving."""
    pipeline, heads, batch = Pipeline(target, call.qkvz.device), call.weights._heads, call.batch
    scratch = {
        "mixed_ptr": pipeline.scratch(torch.float32, batch.num_tokens * heads.conv_dim),
        "plan_ptr": pipeline.scratch(torch.int64, 3 * batch.num_seqs),
    }
    launches = {}
    for adjacent in (True, False):
        args = _bind(call, target, adjacent) | scratch
        launches[adjacent] = (
            grid_stride_launch(ascend_delta_gather, batch.num_seqs * heads.num_k_heads, args, target),
            _conv(call, target, args),
            grid_stride_launch(ascend_delta_update, batch.num_segments * heads.num_v_heads, args, target),
        )
        pipeline.variants += launches[adjacent]
    for launch in launches[bool(call.qkvz.stride(1) == 1 and call.out.stride(1) == 1)]:
        pipeline.add(launch)
    return pipeline


def _bind(call: DeltaCall, target: Target, adjacent: bool) -> dict[str, Any]:
    """Return the kernels' arguments. If `adjacent`, they are compiled for qkvz and out with a column stride of 1."""
    weights, heads, states = call.weights, call.weights._heads, call.states
    # The compiler refuses a stride of 0, which an axis of one element has.
    strides = [exact(states.stride(0)), *(exact(stride_of(states, axis)) or 1 for axis in (1, 2, 3))]
    block_k, block_v = block_of(heads.head_k_dim), block_of(heads.head_v_dim)
    # An element costs its fp32 temporaries and its transfers, which pad it to 32 bytes unless K is contiguous.
    element_bytes = 48 if strides[3] == 1 else 192
    args = {
        **call.batch.kernel_args(),
        **{f"{name}_ptr": pointer(getattr(call, name)) for name in ("qkvz", "ba", "out")},
        **{f"{name}_row_stride": stride_of(getattr(call, name)) for name in ("qkvz", "ba", "out")},
        **{f"{name}_column_stride": stride_of(getattr(call, name), 1) for name in ("qkvz", "ba", "out")},
        **dict(zip(("POOL_LINE_STRIDE", "HEAD_STRIDE", "V_STRIDE", "K_STRIDE"), strides, strict=True)),
        "pool_ptr": pointer(states),
        "a_log_ptr": pointer(weights.A_log),
        "dt_bias_ptr": pointer(weights.dt_bias),
        "norm_weight_ptr": pointer(weights.norm_weight),
        "A_LOG_STRIDE": stride_of(weights.A_log),
        "DT_BIAS_STRIDE": stride_of(weights.dt_bias),
        "NORM_STRIDE": weights.norm_weight.stride(0),
        "rows_ptr": pointer(call.token_indices),
        "rows_stride": stride_of(call.token_indices),
        "num_rows": call.qkvz.shape[0],
        "K_HEADS": heads.num_k_heads,
        "GROUP": heads.group,
        "K": heads.head_k_dim,
        "V": heads.head_v_dim,
        **{name.upper(): value for name, value in heads.columns._asdict().items()},
        "MAX_BETA": heads.max_beta,
        "EPS": heads.eps,
        "SILU_GATE": heads.gate == "silu",
        "SPECULATIVE": call.num_accepted_tokens is not None,
        "BLOCK_K": block_k,
        "BLOCK_V": block_v,
        "SLICE_V": min(floor_pow2(target.shared_bytes // (block_k * element_bytes)), block_v),
    }
    return args | ({"qkvz_column_stride": Fixed(1), "out_column_stride": Fixed(1)} if adjacent else {})


def _conv(call: DeltaCall, target: Target, args: dict[str, Any]) -> Launch:
    """`causal_conv1d_update`'s launch, in place on `mixed`, with the lines and counts that the gather left."""
    weights, dim, num_seqs = call.weights, call.weights._heads.conv_dim, call.batch.num_seqs
    x = replace(call.qkvz, shape=(call.num_tokens, dim), strides=(dim, 1))  # type: ignore[type-var]
    update = Update(
        x=x, conv_state=call.conv_states, weight=weights.conv_weight, bias=weights.conv_bias, silu=True, out=x,
        conv_state_indices=call.state_indices, num_accepted_tokens=call.num_accepted_tokens,
        query_start_loc=call.query_start_loc, max_query_len=call.max_query_len, null_block_id=None,
        has_initial_state=call.has_initial_state, backend=None,
    )  # fmt: skip
    launch, lines = launch_of(update, target, channel_last=True), args["plan_ptr"]
    given = {"x_ptr": args["mixed_ptr"], "out_ptr": args["mixed_ptr"], "state_indices_ptr": lines}
    if call.num_accepted_tokens is not None:
        skipped = 2 * num_seqs * lines.dtype.itemsize
        given["accepted_ptr"] = replace(
            lines, aligned=False, offset=lines.offset + skipped, nbytes=lines.nbytes - skipped
        )
    given.update(state_indices_stride=1, accepted_stride=1)
    given["ROUNDS_HISTORY"] = call.conv_states.dtype not in (torch.float32, call.qkvz.dtype)
    return replace(launch, args={**launch.args, **given})
