"""A delta-rule call as the tuples that the GPU's kernels take. A `Fixed` field is compiled in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep._core.sizes import exact
from tilestep._runtime.launch import Fixed, Multiple, Pointer, Typed, is_aligned, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.recurrent.common.kernel_batch import SEARCH_WIDTH
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.tiles import block_of

VECTOR = 8  # Elements in the widest access to a 16-bit tensor.


class Vector(NamedTuple):
    ptr: Pointer | None
    stride: Any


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
    """The layer's heads. The offsets and steps are `Columns`'."""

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


class Conv(NamedTuple):
    """The filter, and the pool of conv states."""

    weight_ptr: Pointer
    weight_stride: Fixed
    tap_stride: Fixed
    bias_ptr: Pointer | None
    bias_stride: Fixed
    width: Fixed
    pool_ptr: Pointer
    line_stride: Fixed
    channel_stride: Fixed
    column_stride: Fixed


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
    """Speculation. The columns are those of `state_indices`."""

    accepted: Vector
    column_stride: int
    num_columns: int
    max_conv_accepted: int


def bind(call: DeltaCall, target: Target) -> dict[str, Any]:
    """The arguments of every kernel, for tensors of any strides."""
    weights, heads, conv_states, states = call.weights, call.weights._heads, call.conv_states, call.states
    blocks = block_of(heads.head_k_dim), block_of(heads.head_v_dim)
    sizes = (heads.num_k_heads, heads.num_v_heads, heads.group, heads.head_k_dim, heads.head_v_dim, *blocks)
    filter_strides = (Fixed(weights.conv_weight.stride(axis)) for axis in (0, 1))
    bias = _own_vector(weights.conv_bias)
    return {
        "qkvz": matrix(call.qkvz),
        "out": matrix(call.out),
        "sizes": Sizes(*map(Fixed, (*sizes, heads.key_dim, heads.conv_dim, heads.interleaved, *heads.columns))),
        "conv": Conv._make(
            (_own(weights.conv_weight), *filter_strides, *bias, Fixed(weights._width), *_pool(conv_states))
        ),
        "gates": Gates(
            matrix(call.ba), _own_vector(weights.A_log), _own_vector(weights.dt_bias), Fixed(heads.max_beta)
        ),
        "norm": Norm(_own_vector(weights.norm_weight), Fixed(heads.eps), Fixed(heads.gate == "silu")),
        "pool": Pool(*_pool(states)),
        "batch": _batch(call),
        "has_initial": None if call.has_initial_state is None else _entries(call.has_initial_state),
        "drafts": _drafts(call),
        "checkpoints": None,
        "PTX": target.has_ptx,
        "PDL": target.supports_pdl,
    }


def bind_prefill(call: DeltaCall, pipeline: Pipeline) -> dict[str, Any]:
    """A prefill's kernels are slow to compile, so the same ones serve it with and without these arguments."""

    def entries(tensor: Tensor | None, dtype: torch.dtype) -> Entries:
        return (
            Entries(pipeline.scratch(dtype, 1, aligned=False), 0, Typed(0, "i32"))
            if tensor is None
            else _entries(tensor)
        )

    checkpoints = (entries(tensor, torch.int32) for tensor in (call.checkpoint_offsets, call.checkpoint_indices))
    return {"has_initial": entries(call.has_initial_state, torch.bool), "checkpoints": Checkpoints(*checkpoints)}


def matrix(tensor: Tensor, vectorized: bool = False) -> Matrix:
    if vectorized:
        return Matrix(pointer(tensor, aligned=True), Multiple(stride_of(tensor), VECTOR), Fixed(1))
    return Matrix(pointer(tensor), stride_of(tensor), stride_of(tensor, 1))


def is_vectorizable(tensor: Tensor) -> bool:
    return bool(is_aligned(tensor) and tensor.stride(1) == 1 and stride_of(tensor) % VECTOR == 0)


def _own(tensor: Tensor | None) -> Any:
    """The pointer to a tensor that belongs to the layer, whose alignment therefore never changes."""
    return pointer(tensor, is_aligned(tensor))


def _own_vector(tensor: Tensor | None) -> Vector:
    return Vector(_own(tensor), Fixed(stride_of(tensor)))


def _vector(tensor: Tensor | None) -> Vector:
    return Vector(pointer(tensor), stride_of(tensor))


def _entries(tensor: Tensor) -> Entries:
    return Entries(pointer(tensor), stride_of(tensor), Typed(tensor.shape[0], "i32"))


def _pool(pool: Tensor) -> tuple[Any, ...]:
    """A pool of one line keeps its stride, so that a larger one finds the same kernel."""
    strides = (pool.stride(0), *(stride_of(pool, axis) for axis in range(1, pool.dim())))
    return _own(pool), *(Fixed(exact(stride)) for stride in strides)


def _batch(call: DeltaCall) -> Batch:
    batch = call.batch
    # The smallest step that covers every segment, so that the search's first load caches what its second needs.
    counts = batch.num_seqs, batch.num_tokens, call.qkvz.shape[0], ceil_div(batch.num_seqs + 2, SEARCH_WIDTH.value)
    vectors = map(_vector, (call.query_start_loc, call.state_indices, call.token_indices))
    null = Typed(batch.kernel_args()["null_block_id"], "i32")
    return Batch._make((*vectors, *(Typed(count, "i32") for count in counts), batch.num_lines, null))


def _drafts(call: DeltaCall) -> Drafts | None:
    if call.num_accepted_tokens is None:
        return None
    column_stride = stride_of(call.state_indices, 1) if call.state_indices.dim() == 2 else 0
    return Drafts(_vector(call.num_accepted_tokens), column_stride, call.num_columns, call.max_conv_accepted)
