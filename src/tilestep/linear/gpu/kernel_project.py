"""The kernels that run a call's projections in one launch. Each matrix has the programs from PID_START to PID_END."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.cluster import cluster_share_stores, place_in_cluster
from tilestep._device.math import dot_operand, narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.formats.matmul.kernel_tiled import multiply_tile
from tilestep.formats.matmul.kernel_vector import cut_rows, fetch_rows, multiply_rows
from tilestep.linear.gpu.kernel_norm import add_and_normalise, load_norm_weight

_LINE_BITS = tl.constexpr(1024)


@triton.jit
def load_bias(matrix: "tl.tuple", rows: tl.tensor) -> tl.tensor:
    if matrix.bias_ptr is None:
        bias = tl.zeros(rows.shape, tl.float32)
    else:
        bias = tl.load(matrix.bias_ptr + rows.to(tl.int64) * matrix.BIAS_STRIDE)
    return bias


@triton.jit
def _project_token(norm: "tl.tuple", matrix: "tl.tuple", FORMAT: tl.constexpr, PDL: tl.constexpr) -> None:
    first = (tl.program_id(0) - matrix.PID_START) * matrix.BLOCK_N
    outputs = first + tl.arange(0, matrix.BLOCK_N)
    rows = tl.minimum(outputs, matrix.N - 1)
    fetched = fetch_rows(matrix, tl.zeros([1], tl.int32), first, rows, FORMAT)
    weight, bias = load_norm_weight(norm), load_bias(matrix, rows)
    pdl_wait_then_release(PDL)
    y = multiply_rows(fetched, add_and_normalise(norm, weight, 0, tl.program_id(0) == 0), FORMAT) + bias.to(tl.float32)
    tl.store(matrix.out_ptr + outputs, narrow(y, matrix.out_ptr.dtype.element_ty), outputs < matrix.N)


@triton.jit
def linear_matvec(norm: "tl.tuple", matrices: "tl.tuple", COUNT: tl.constexpr, PDL: tl.constexpr) -> None:
    """Project one token. A program loads a few whole rows before it waits, and then repeats the add and the norm.

    With 64 bf16 and 12,288 FP8 rows of 2,048, programs 0-15 have 4 bf16 rows each, and the other 1,536 have 8 FP8 rows.
    Program 0 also stores the sum, which is why that cannot overwrite the residual.
    """
    for i in tl.static_range(COUNT):
        if (tl.program_id(0) >= matrices[i].PID_START) & (tl.program_id(0) < matrices[i].PID_END):
            _project_token(norm, matrices[i], matrices[i].FORMAT, PDL)


@triton.jit
def linear_few_tokens(
    inputs: "tl.tuple",
    matrix: "tl.tuple",
    num_tokens: tl.int32,
    BLOCK_M: tl.constexpr,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Project a few tokens by a matrix that fits the cores' registers, where it waits for them.

    With 2,048 rows of 4,096, each of 128 programs has 16 rows, and each of its 8 warps has 4 runs of 128 inputs.
    """
    FORMAT: tl.constexpr = matrix.FORMAT
    first, tokens = tl.program_id(0) * matrix.BLOCK_N, tl.arange(0, BLOCK_M).to(tl.int64)
    outputs, live = first + tl.arange(0, matrix.BLOCK_N), tokens < num_tokens
    rows = tl.minimum(outputs, matrix.N - 1)
    fetched, bias = fetch_rows(matrix, tl.zeros([1], tl.int32), first, rows, FORMAT), load_bias(matrix, rows)
    weights, scales = cut_rows(fetched, RUNS, inputs.ptr.dtype.element_ty, FORMAT)
    pdl_wait_then_release(PDL)
    run: tl.constexpr = matrix.BLOCK_K // RUNS
    columns = tl.arange(0, RUNS)[:, None, None] * run + tl.arange(0, run)[None, :, None]
    x = tl.load(
        inputs.ptr + tokens[None, None, :] * inputs.stride + columns, live[None, None, :] & (columns < matrix.K), 0.0
    )
    y = FORMAT.finish(tl.sum(tl.dot(weights, dot_operand(x)) * scales, 0), fetched[2]) + bias.to(tl.float32)[:, None]
    out_ptrs = matrix.out_ptr + tokens[None, :] * matrix.out_stride + outputs[:, None]
    tl.store(out_ptrs, narrow(y, matrix.out_ptr.dtype.element_ty), live[None, :] & (outputs[:, None] < matrix.N))


@triton.jit
def _project_tile(
    matrix: "tl.tuple",
    inputs: "tl.tuple",
    program: tl.tensor,
    split: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    outputs = (program - matrix.PID_START) * matrix.BLOCK_N + tl.arange(0, matrix.BLOCK_N)
    rows = tl.minimum(outputs, matrix.N - 1).to(tl.int64)
    located, bias = FORMAT.locate(matrix.weights, split, rows, FORMAT), load_bias(matrix, rows)
    starts = FORMAT.find_rows(located, rows)
    if matrix.PREFETCH > 0:
        packing: tl.constexpr = FORMAT.format.weights_per_element
        line: tl.constexpr = _LINE_BITS // starts[0].dtype.element_ty.primitive_bitwidth
        columns = tl.arange(0, max(matrix.PREFETCH // (line * packing), 1))[None, :] * line
        prefetch(starts[0][:, None] + columns * starts[1], columns < (matrix.K + packing - 1) // packing)
    pdl_wait_then_release(PDL)
    if inputs.GROUP_SIZE > 0:
        groups: tl.constexpr = (matrix.K + inputs.GROUP_SIZE - 1) // inputs.GROUP_SIZE
        group_scale_ptrs = inputs.scales_ptr + (tokens * SPLITS + split) * groups
    else:
        group_scale_ptrs = None
    acc = multiply_tile(
        starts, inputs.ptr + split * matrix.K + tokens * inputs.stride, group_scale_ptrs, live, FORMAT, matrix.K,
        inputs.GROUP_SIZE, matrix.BLOCK_K, 0, matrix.STAGES, matrix.UNROLL,
    )  # fmt: skip
    y = FORMAT.finish(acc, located)
    if inputs.scales_ptr is not None and inputs.GROUP_SIZE == 0:
        y *= tl.load(inputs.scales_ptr + tokens, live, 0.0)[None, :]
    y = narrow(y + tl.where(split == 0, bias.to(tl.float32), 0.0)[:, None], matrix.out_ptr.dtype.element_ty)
    out_ptrs = matrix.out_ptr + (tokens[None, :] * SPLITS + split) * matrix.out_stride + outputs[:, None]
    tl.store(out_ptrs, y, live[None, :] & (outputs[:, None] < matrix.N))


@triton.jit
def linear_matmul(
    inputs: "tl.tuple",
    matrices: "tl.tuple",
    num_tokens: tl.int32,
    COUNT: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Project a batch. Each BLOCK_M tokens have PROGRAMS x SPLITS programs, and each matrix has its own `inputs`.

    With 64 and 12,288 rows in tiles of 64, program 0 has the first matrix and programs 1-192 the second. A program
    asks L2 for the first PREFETCH weights of its rows before it waits. A matrix's K is that of one split. Its
    splits are located as experts would be, and their sums go to [tokens, SPLITS, N] in fp32.
    """
    program, split = tl.program_id(0) % PROGRAMS, tl.program_id(0) // PROGRAMS % SPLITS
    tokens = (tl.program_id(0) // (PROGRAMS * SPLITS) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    live = tokens < num_tokens
    for i in tl.static_range(COUNT):
        if (program >= matrices[i].PID_START) & (program < matrices[i].PID_END):
            _project_tile(matrices[i], inputs[i], program, split, tokens, live, matrices[i].FORMAT, SPLITS, PDL)


@triton.jit
def _add_splits(
    matrix: "tl.tuple", total: "tl.tuple", program: tl.tensor, tokens: tl.tensor, live: tl.tensor, SPLITS: tl.constexpr
) -> None:
    outputs = (program - matrix.PID_START) * matrix.BLOCK_N + tl.arange(0, matrix.BLOCK_N)[None, :]
    mask, y = live[:, None] & (outputs < matrix.N), tl.zeros([tokens.shape[0], outputs.shape[1]], tl.float32)
    for split in tl.static_range(SPLITS):
        sums_ptrs = matrix.out_ptr + (tokens[:, None] * SPLITS + split) * matrix.N + outputs
        y += tl.load(sums_ptrs, mask, 0.0, cache_modifier=".cg")
    tl.store(total.ptr + tokens[:, None] * total.stride + outputs, narrow(y, total.ptr.dtype.element_ty), mask)


@triton.jit
def linear_matmul_cluster(
    inputs: "tl.tuple",
    matrices: "tl.tuple",
    totals: "tl.tuple",
    num_tokens: tl.int32,
    COUNT: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`linear_matmul` and `linear_matmul_sum` in one launch. A tile's splits are a cluster, and all take one branch.

    With 5,120 rows in tiles of 64 and 4 splits, programs 4-7 have rows 64-127. Program 7 then adds their sums in order.
    """
    cluster, split = place_in_cluster(SPLITS, PTX)
    program, tokens = cluster % PROGRAMS, (cluster // PROGRAMS * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    live = tokens < num_tokens
    for i in tl.static_range(COUNT):
        if (program >= matrices[i].PID_START) & (program < matrices[i].PID_END):
            _project_tile(matrices[i], inputs[i], program, split, tokens, live, matrices[i].FORMAT, SPLITS, PDL)
            cluster_share_stores(SPLITS, PTX)
            if split == SPLITS - 1:
                _add_splits(matrices[i], totals[i], program, tokens, live, SPLITS)


@triton.jit
def linear_matmul_sum(
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.int64,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add the splits in order. With N = 2,048 and BLOCK = 512, program 5 has outputs 512-1,023 of token 1."""
    pdl_wait_then_release(PDL)
    blocks: tl.constexpr = (N + BLOCK - 1) // BLOCK
    token, outputs = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(sums_ptr + (token * SPLITS + split) * N + outputs, outputs < N, 0.0)
    tl.store(out_ptr + token * out_stride + outputs, narrow(y, out_ptr.dtype.element_ty), outputs < N)
