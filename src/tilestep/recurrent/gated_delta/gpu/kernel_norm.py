"""The prefill's gated norm, into the rows of `out`. It is the last launch, unless the scan has applied it."""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_release, pdl_wait
from tilestep.recurrent.gated_delta.gpu.kernel_steps import find_chunk, open_sequence, row_of, token_tile, value_column
from tilestep.recurrent.gated_delta.kernel_gates import gated_norm


@triton.jit
def head_rows(
    matrix: tl.tuple,
    batch: tl.tuple,
    first_column: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    V: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Pointers to these lanes of one head, for up to `count` packed tokens from `first`, and their mask."""
    tokens = tl.arange(0, TOKENS)[:, None]
    rows, found = row_of(batch, first + tokens, tokens < count)
    columns = (first_column + lanes[None, :]).to(tl.int64)
    return matrix.ptr + rows * matrix.row_stride + columns * matrix.column_stride, found & (lanes[None, :] < V)


@triton.jit
def _sum_in_pairs(values: tl.tensor) -> tl.tensor:
    """Each row's sum, in an order that does not depend on how the row is spread over threads."""
    if values.shape[1] == 1:
        total = values
    else:
        total = _sum_in_pairs(tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]), 2))
    return total


@triton.jit
def load_gate(
    qkvz: tl.tuple,
    sizes: tl.tuple,
    batch: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """A head's z for up to `count` packed tokens from `first`."""
    column, lanes = sizes.z_offset + value_column(sizes, head), tl.arange(0, sizes.BLOCK_V)
    ptrs, mask = head_rows(qkvz, batch, column, first, count, lanes, sizes.V, TOKENS)
    return tl.load(ptrs, mask=mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def store_normed(
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    batch: tl.tuple,
    o: tl.tensor,
    z: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    PTX: tl.constexpr,
) -> None:
    """Store the gated norm of o, where o and z are [tokens, BLOCK_V]. Both kernels that call this get the same bits."""
    lanes, o = tl.arange(0, sizes.BLOCK_V), o.to(tl.float32)
    weight = tl.load(norm.weight.ptr + lanes[None, :].to(tl.int64) * norm.weight.stride, mask=lanes[None, :] < sizes.V)
    y = gated_norm(o, z, weight, norm.eps, sizes.V, norm.silu_gate, PTX, _sum_in_pairs(o * o))
    ptrs, mask = head_rows(out, batch, head * sizes.V, first, count, lanes, sizes.V, o.shape[0])
    tl.store(ptrs, narrow(y, out.ptr.dtype.element_ty), mask=mask)


@triton.jit
def _await_scan(progress_ptr: tl.tensor, tokens: tl.tensor, SLICES: tl.constexpr, PDL: tl.constexpr) -> None:
    """Wait until the scan has stored `tokens` outputs of a head. Without PDL the scan has already ended."""
    if PDL:
        for part in tl.static_range(SLICES):
            while tl.atomic_add(progress_ptr + part, 0, sem="acquire") < tokens:
                tl.inline_asm_elementwise("nanosleep.u32 1000; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def delta_norm(
    mixed_ptr: tl.tensor,
    progress_ptr: tl.tensor,
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    batch: tl.tuple,
    span: tl.int32,
    SLICES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Apply the gated norm to the scan's outputs. A program takes BLOCK_T tokens of one value head.

    With BLOCK_T = 32 and 32 heads, a sequence of 40 tokens has 64 programs, and the second 32 of them have 8 tokens.

    With a `span`, the scan reports its progress, and a program waits only for its own tokens. The scan's programs have
    all started by then, so none can be kept from a core. Program 0 waits as usual, so that this kernel's end means the
    end of all.
    """
    if (span == 0) | (tl.program_id(0) == 0):
        pdl_wait(PDL)
    pdl_release(PDL)
    head = tl.program_id(0) % sizes.v_heads
    sequence, start, length, valid, offset = find_chunk(batch, tl.program_id(0) // sizes.v_heads, BLOCK_T)
    _, live, _ = open_sequence(batch, None, sequence, start, valid, False)
    if ~live | (offset >= length):
        return

    first, count, tokens = start + offset, length - offset, tl.arange(0, BLOCK_T)
    z = load_gate(qkvz, sizes, batch, head, first, count, BLOCK_T)
    if span > 0:
        head_ptr = progress_ptr + (sequence * sizes.v_heads + head) * SLICES
        _await_scan(head_ptr, tl.minimum(offset + BLOCK_T, length), SLICES, PDL)
    o_ptr = mixed_ptr + first.to(tl.int64) * sizes.conv_dim + 2 * sizes.key_dim + head * sizes.V
    o_ptrs, mask = token_tile(o_ptr, sizes.conv_dim, sizes.V, BLOCK_T, sizes.BLOCK_V)
    o = tl.load(o_ptrs, mask=mask & (tokens[:, None] < count), other=0.0, cache_modifier=".cg")
    store_normed(out, sizes, norm, batch, o, z, head, first, count, PTX)
