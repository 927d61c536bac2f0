"""A delta-rule call as the tuples that the GPU's kernels take. A `Fixed` field is compiled in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._runtime.launch import (
    Fixed,
    Multiple,
    Pointer,
    Typed,
    Vector,
    is_aligned,
    own_pointer,
    pointer,
    stride_of,
)
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.recurrent.common.batch import StateBatch
from tilestep.recurrent.common.operands import VECTOR, bind_conv, pool_strides
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.heads import Heads
from tilestep.recurrent.gated_delta.tiles import block_of


class Entries(NamedTuple):
    """An optional vector with an entry for each sequence. If it is absent, `size` is 0, and the kernel is the same."""

    ptr: Pointer
    stride: int
    size: Typed


class Matrix(NamedTuple):
    ptr: Pointer
    row_stride: Any
    column_stride: Any


class Sizes(NamedTuple):
    """The layer's heads as constants. `Columns` explains the offsets and steps."""

    k_heads: Fixed
    v_heads: Fixed
    group: Fixed
    K: Fixed
    V: Fixed
    BLOCK_K: Fixed
    BLOCK_V: Fixed
    key_dim: Fixed
    conv_dim: Fixed
    interleaved: Fixed
    k_offset: Fixed
    v_offset: Fixed
    z_offset: Fixed
    key_step: Fixed
    value_step: Fixed
    a_offset: Fixed
    gate_step: Fixed


class Gates(NamedTuple):
    ba: Matrix
    a_log: Vector
    dt_bias: Vector
    max_beta: Fixed


class Norm(NamedTuple):
    weight: Vector
    eps: Fixed
    silu_gate: Fixed


class Pool(NamedTuple):
    ptr: Pointer
    line_stride: Fixed
    head_stride: Fixed
    v_stride: Fixed
    k_stride: Fixed


class Batch(NamedTuple):
    """A `StateBatch`, and the row of each token. `num_rows` is that of qkvz, ba and out."""

    starts: Vector
    state_indices: Vector
    rows: Vector
    num_seqs: Typed
    num_tokens: Typed
    num_rows: Typed
    search_step: Typed
    num_lines: int
    null_block_id: Typed


class Checkpoints(NamedTuple):
    offsets: Entries
    lines: Entries


class Drafts(NamedTuple):
    """The arguments of speculative decoding. The columns are those of `state_indices`."""

    accepted: Vector
    column_stride: int
    num_columns: int
    max_conv_accepted: int


def bind(call: DeltaCall, target: Target) -> dict[str, Any]:
    """The arguments of every kernel, for tensors of any strides."""
    weights, heads, conv_states = call.weights, call.weights._heads, call.conv_states
    return {
        "qkvz": matrix(call.qkvz),
        "out": matrix(call.out),
        "sizes": bind_sizes(heads),
        "conv": bind_conv(weights.conv_weight, weights.conv_bias, conv_states, silu=True, pointer_to=own_pointer),
        "gates": Gates(
            matrix(call.ba), _own_vector(weights.A_log), _own_vector(weights.dt_bias), Fixed(heads.max_beta)
        ),
        "norm": Norm(_own_vector(weights.norm_weight), Fixed(heads.eps), Fixed(heads.gate == "silu")),
        "pool": bind_pool(call.states),
        "batch": bind_batch(call.batch, call.token_indices, call.qkvz.shape[0]),
        "has_initial": None if call.has_initial_state is None else _entries(call.has_initial_state),
        "drafts": _drafts(call),
        "checkpoints": None,
        "PTX": target.has_ptx,
        "PDL": target.supports_pdl,
    }


def bind_sizes(heads: Heads) -> Sizes:
    sizes = dict(
        k_heads=heads.num_k_heads, v_heads=heads.num_v_heads, group=heads.group, K=heads.head_k_dim, V=heads.head_v_dim,
        BLOCK_K=block_of(heads.head_k_dim), BLOCK_V=block_of(heads.head_v_dim), key_dim=heads.key_dim,
        conv_dim=heads.conv_dim, interleaved=heads.interleaved, **heads.columns._asdict(),
    )  # fmt: skip
    return Sizes(**{name: Fixed(size) for name, size in sizes.items()})


def bind_pool(states: Tensor) -> Pool:
    return Pool(ptr=own_pointer(states), **pool_strides(states, "head_stride", "v_stride", "k_stride"))


def bind_prefill(call: DeltaCall, pipeline: Pipeline) -> dict[str, Any]:
    """Bind a prefill's optional tensors so that the same kernels, which compile slowly, serve with and without them."""

    def entries(tensor: Tensor | None, dtype: torch.dtype) -> Entries:
        if tensor is None:
            return Entries(pipeline.scratch(dtype, 1, aligned=False), 0, Typed(0, "i32"))
        return _entries(tensor)

    checkpoints = (entries(tensor, torch.int32) for tensor in (call.checkpoint_offsets, call.checkpoint_indices))
    return {"has_initial": entries(call.has_initial_state, torch.bool), "checkpoints": Checkpoints(*checkpoints)}


def matrix(tensor: Tensor, vectorized: bool = False) -> Matrix:
    if vectorized:
        return Matrix(pointer(tensor, aligned=True), Multiple(stride_of(tensor), VECTOR), Fixed(1))
    return Matrix(pointer(tensor), stride_of(tensor), stride_of(tensor, 1))


def is_vectorizable(tensor: Tensor) -> bool:
    return bool(is_aligned(tensor) and tensor.stride(1) == 1 and stride_of(tensor) % VECTOR == 0)


def _own_vector(tensor: Tensor | None) -> Vector:
    return Vector(own_pointer(tensor), Fixed(stride_of(tensor)))


def _entries(tensor: Tensor) -> Entries:
    return Entries(pointer(tensor), stride_of(tensor), Typed(tensor.shape[0], "i32"))


def bind_batch(batch: StateBatch, token_indices: Tensor | None = None, num_rows: int = 0) -> Batch:
    args = batch.kernel_args()
    return Batch(
        starts=Vector.named("starts", args),
        state_indices=Vector.named("state_indices", args),
        rows=Vector(pointer(token_indices), stride_of(token_indices)),
        num_rows=Typed(num_rows, "i32"),
        num_lines=args["num_lines"],
        **{name: Typed(args[name], "i32") for name in ("num_seqs", "num_tokens", "search_step", "null_block_id")},
    )


def _drafts(call: DeltaCall) -> Drafts | None:
    if call.num_accepted_tokens is None:
        return None
    args, most = call.batch.kernel_args(), max_accepted(call.conv_states, call.weights.conv_weight)
    return Drafts(Vector.named("accepted", args), args["indices_column_stride"], args["num_columns"], most)
