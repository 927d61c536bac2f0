"""Turning a commit into its one launch."""

from torch import Tensor

from tilestep._core.intmath import ceil_div, floor_pow2
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Wait, own_pointer
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.commit.arguments import CommitCall
from tilestep.recurrent.gated_delta.commit.kernel_commit import delta_commit
from tilestep.recurrent.gated_delta.tiles import block_of

_CHANNELS, _STATE_ELEMENTS = 1024, 4096  # What one job moves.
_STRIDED_BYTES = 192  # What an element costs on Ascend's chip, where a transfer pads it to 32 bytes.


def plan(call: CommitCall, target: Target) -> Pipeline:
    """Plan the commit's one launch, whose kernel serves every batch size."""
    heads, channels, elements = call.weights._heads, _CHANNELS, _STATE_ELEMENTS
    if target.ascend:
        channels = floor_pow2(target.shared_bytes // (_STRIDED_BYTES * call.weights._width))
        if call.states.stride(3) != 1:
            elements = floor_pow2(target.shared_bytes // _STRIDED_BYTES)
    block_d, block_k = min(channels, block_of(heads.conv_dim)), block_of(heads.head_k_dim)
    rows = min(elements // block_k, block_of(heads.head_v_dim))
    conv_jobs, head_jobs = ceil_div(heads.conv_dim, block_d), ceil_div(heads.head_v_dim, rows)
    sequence_jobs = conv_jobs + heads.num_v_heads * head_jobs
    args = {
        **call.batch.kernel_args(),
        **_strides(call.conv_states, "CONV_LINE_STRIDE", "CHANNEL_STRIDE", "COLUMN_STRIDE"),
        **_strides(call.states, "POOL_LINE_STRIDE", "HEAD_STRIDE", "V_STRIDE", "K_STRIDE"),
        "conv_ptr": own_pointer(call.conv_states),
        "pool_ptr": own_pointer(call.states),
        "max_conv_accepted": max_accepted(call.conv_states, call.weights.conv_weight),
        "DIM": heads.conv_dim,
        "STATE_LEN": call.weights._width - 1,
        "K": heads.head_k_dim,
        "V": heads.head_v_dim,
        "BLOCK_D": block_d,
        "BLOCK_K": block_k,
        "SLICE_V": rows,
        "CONV_JOBS": conv_jobs,
        "HEAD_JOBS": head_jobs,
        "SEQUENCE_JOBS": sequence_jobs,
        "PDL": target.supports_pdl,
    }
    pipeline, jobs = Pipeline(target, call.states.device), call.batch.num_seqs * sequence_jobs
    pipeline.add(grid_stride_launch(delta_commit, jobs, args, target, wait=Wait.BEFORE_TRIGGER))
    return pipeline


def _strides(pool: Tensor, *names: str) -> dict[str, int]:
    """Name a pool's strides as constants. A 0, which an axis of one element may have, becomes 1 for Ascend."""
    return {name: exact(pool.stride(axis)) or 1 for axis, name in enumerate(names)}
