"""The kernel that projects up to 8 tokens of bf16 by large matrices. A strip is a program's BLOCK_N whole rows.

Weights go straight from memory to the registers in which the matrix instruction wants them. So a program needs no
shared memory for them, and can load them before it waits. While one kernel's last programs run, the next kernel's first
ones already fill the rest of the cores.

A thread loads pieces of 16 bytes. Lanes 0-3 of a warp have neighbouring pieces of one row, lanes 4-7 the same of the
next row, and the next warp the pieces after those. A sum's terms may come in any order, so no value leaves its thread.
"""

import triton
import triton.language as tl

from tilestep._device.math import dot_operand, narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.linear.gpu.kernel_project import load_bias


@triton.jit
def _as_operand(values: tl.tensor, WARPS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """[blocks x threads, inputs] as [WARPS, blocks x 8, inputs x 4], in which a row's lanes take turns with pairs.

    Triton would give a lane longer runs if it saw narrower loads behind the operand. It cannot see past this move.
    """
    blocks: tl.constexpr = values.shape[0] // (32 * WARPS)
    if PTX:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, False, 2)
    apart = tl.reshape(values, [blocks, WARPS, 8, 4, values.shape[1] // 2, 2])
    return tl.reshape(tl.permute(apart, (1, 0, 2, 4, 3, 5)), [WARPS, blocks * 8, values.shape[1] * 4])


@triton.jit
def _load_inputs(
    x: "tl.tuple",
    num_tokens: tl.tensor,
    first: tl.constexpr,
    matrix: "tl.tuple",
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """The inputs of 8 / TOKENS steps from the `first`, [threads, inputs]. Each has TOKENS of a sum's 8 columns."""
    width: tl.constexpr = matrix.BLOCK_K // (4 * WARPS)
    threads = tl.arange(0, 32 * WARPS)[None, :, None]
    token, step = threads // 4 % TOKENS, first + threads // 4 % 8 // TOKENS
    k = step * matrix.BLOCK_K + (threads // 32 * 4 + threads % 4) * width
    runs = tl.arange(0, width // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    loaded = tl.load(x.ptr + token * x.stride + k + runs, (token < num_tokens) & (k < matrix.K), 0.0)
    return tl.reshape(tl.permute(dot_operand(loaded), (1, 0, 2)), [32 * WARPS, width])


@triton.jit
def _multiply(acc: tl.tensor, piece: "tl.tuple", inputs: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Add a step's product to the sums, [warps, rows, 8]."""
    warps: tl.constexpr = acc.shape[0]
    values, scales = FORMAT.widen(piece, FORMAT)
    weights = _as_operand(values, warps, FORMAT.ptx)
    inputs = tl.permute(_as_operand(inputs, warps, FORMAT.ptx), (0, 2, 1))
    if len(tl.to_tensor(scales).shape) == 0:
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")
    else:  # A row's four lanes have one scale, and two of its sums each.
        each = tl.reshape(tl.broadcast_to(scales, [scales.shape[0], 2]), [acc.shape[1] // 8, warps, 8, 8])
        each = tl.reshape(tl.permute(each, (1, 0, 2, 3)), acc.shape)
        acc = tl.fma(tl.dot(weights, inputs, input_precision="ieee"), each, acc)
    return acc


@triton.jit
def _project_strip(
    matrix: "tl.tuple",
    x: "tl.tuple",
    num_tokens: tl.tensor,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A step takes BLOCK_K inputs of each row, and the pieces of STAGES steps are on their way at a time.

    Several steps share one load of the inputs, of which each keeps only its own columns' sums.
    """
    steps: tl.constexpr = (matrix.K + matrix.BLOCK_K - 1) // matrix.BLOCK_K
    sharing: tl.constexpr = 8 // TOKENS
    first, lanes = (tl.program_id(0) - matrix.PID_START) * matrix.BLOCK_N, tl.arange(0, matrix.BLOCK_N * 4 * WARPS)
    rows = tl.minimum(first + lanes // (32 * WARPS) * 8 + lanes // 4 % 8, matrix.N - 1).to(tl.int64)
    starts = FORMAT.find_rows(FORMAT.locate(matrix.weights, tl.zeros([], tl.int32), rows, FORMAT), rows)
    k = ((lanes // 32 % WARPS * 4 + lanes % 4) * (matrix.BLOCK_K // (4 * WARPS)))[:, None]
    pieces: tl.tuple = ()
    for step in tl.static_range(matrix.STAGES):
        pieces += (FORMAT.load_piece(starts, k + step * matrix.BLOCK_K, matrix.K, FORMAT),)
    outputs = first + tl.arange(0, matrix.BLOCK_N)
    own_rows = tl.minimum(outputs, matrix.N - 1).to(tl.int64)
    located, bias = FORMAT.locate(matrix.weights, tl.zeros([], tl.int32), own_rows, FORMAT), load_bias(matrix, own_rows)
    pdl_wait_then_release(PDL)
    sums: tl.tuple = ()
    for step in tl.static_range(steps):
        if step % sharing == 0:
            inputs = _load_inputs(x, num_tokens, step, matrix, TOKENS, WARPS)
        before = sums[step - sharing] if step >= sharing else tl.zeros([WARPS, matrix.BLOCK_N, 8], tl.float32)
        sums += (_multiply(before, pieces[step], inputs, FORMAT),)
        if step + matrix.STAGES < steps:
            pieces += (FORMAT.load_piece(starts, k + (step + matrix.STAGES) * matrix.BLOCK_K, matrix.K, FORMAT),)
    acc = tl.zeros([WARPS, matrix.BLOCK_N, 8], tl.float32)
    for step in tl.static_range(max(steps - sharing, 0), steps):
        acc = tl.where(tl.arange(0, 8) // TOKENS == step % sharing, sums[step], acc)
    y = tl.sum(tl.sum(tl.reshape(acc, [WARPS, matrix.BLOCK_N, sharing, TOKENS]), 2), 0)
    y = narrow(FORMAT.finish(y, located) + bias.to(tl.float32)[:, None], matrix.out_ptr.dtype.element_ty)
    tokens = tl.arange(0, TOKENS)[None, :].to(tl.int64)
    out_ptrs = matrix.out_ptr + tokens * matrix.out_stride + outputs[:, None]
    tl.store(out_ptrs, y, (tokens < num_tokens) & (outputs[:, None] < matrix.N))


@triton.jit
def linear_strips(
    x: "tl.tuple",
    matrices: "tl.tuple",
    num_tokens: tl.int32,
    COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With 96 bf16 and 16,384 FP8 rows in strips of 16, programs 0-5 have the first matrix, and 6-1,029 the second."""
    for i in tl.static_range(COUNT):
        if (tl.program_id(0) >= matrices[i].PID_START) & (tl.program_id(0) < matrices[i].PID_END):
            _project_strip(matrices[i], x, num_tokens, matrices[i].FORMAT, TOKENS, WARPS, PDL)
