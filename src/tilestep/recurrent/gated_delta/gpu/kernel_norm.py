"""The prefill's last launch: the gated norm, from scratch into the rows of `out`."""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.gated_delta.gpu.kernel_steps import find_chunk, open_sequence, row_of, token_tile, value_column
from tilestep.recurrent.gated_delta.kernel_gates import gated_norm


@triton.jit
def delta_norm(
    mixed_ptr: tl.tensor,
    qkvz: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    norm: tl.tuple,
    batch: tl.tuple,
    BLOCK_T: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK_T tokens of one value head, and writes zeros if they are padding.

    With BLOCK_T = 32 and 32 heads, a sequence of 40 tokens has 64 programs, and the second 32 of them have 8 tokens.
    """
    pdl_wait_then_release(PDL)
    head = tl.program_id(0) % sizes.v_heads
    sequence, start, length, valid, offset = find_chunk(batch, tl.program_id(0) // sizes.v_heads, BLOCK_T)
    if offset >= length:
        return

    _, live, _ = open_sequence(batch, None, sequence, start, valid, False)
    first, tokens, lanes = start + offset, tl.arange(0, BLOCK_T)[:, None], tl.arange(0, sizes.BLOCK_V)[None, :]
    rows, found = row_of(batch, first + tokens, tokens < length - offset)
    o_ptr = mixed_ptr + first.to(tl.int64) * sizes.conv_dim + 2 * sizes.key_dim + head * sizes.V
    o_ptrs, mask = token_tile(o_ptr, sizes.conv_dim, sizes.V, BLOCK_T, sizes.BLOCK_V)
    o = tl.load(o_ptrs, mask=mask & found & live, other=0.0).to(tl.float32)
    z_columns = (sizes.z_offset + value_column(sizes, head) + lanes).to(tl.int64)
    z = tl.load(qkvz.ptr + rows * qkvz.row_stride + z_columns * qkvz.column_stride, mask=mask & found & live, other=0.0)
    weight = tl.load(norm.weight.ptr + lanes.to(tl.int64) * norm.weight.stride, mask=mask)
    y = tl.where(live, gated_norm(o, z, weight, norm.eps, sizes.V, norm.silu_gate, PTX), 0.0)
    out_ptrs = out.ptr + rows * out.row_stride + (head * sizes.V + lanes).to(tl.int64) * out.column_stride
    tl.store(out_ptrs, narrow(y, out.ptr.dtype.element_ty), mask=mask & found)
