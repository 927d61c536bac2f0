"""A few whole rows of weights times a vector, or times a few vectors that are not quantised.

Without matrix instructions a program can take as few rows as it likes, so even one token keeps every core loading.
A `matrix` is a tuple with the `weights`, their K, and BLOCK_K, the next power of two.
"""

import triton
import triton.language as tl

from tilestep._device.math import dot_operand, to_bf16


@triton.jit
def fetch_rows(
    matrix: "tl.tuple", experts: tl.tensor, first_row: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr
) -> "tl.tuple":
    """Start loading the same `rows` of several experts. They must lie in one block of scales with `first_row`.

    The codes are [rows x experts, BLOCK_K], and zeros for a negative expert.
    """
    shape: tl.constexpr = (rows.shape[0], experts.shape[0])
    count: tl.constexpr = rows.shape[0] * experts.shape[0]
    all_rows = tl.reshape(tl.broadcast_to(rows[:, None], shape), [count]).to(tl.int64)
    all_experts = tl.reshape(tl.broadcast_to(experts[None, :], shape), [count])
    located = FORMAT.locate(matrix.weights, tl.maximum(all_experts, 0), all_rows, FORMAT)
    starts, columns = FORMAT.find_rows(located, all_rows), tl.arange(0, matrix.BLOCK_K)[None, :]
    mask = (all_experts[:, None] >= 0) & (columns < matrix.K)
    codes = tl.load(starts[0][:, None] + columns * starts[1], mask=mask, other=0.0, eviction_policy="evict_first")
    first_rows = tl.zeros(experts.shape, tl.int64) + first_row
    starts = FORMAT.find_rows(FORMAT.locate(matrix.weights, tl.maximum(experts, 0), first_rows, FORMAT), first_rows)
    scales = tl.where(experts[:, None] >= 0, FORMAT.block_scales(starts, matrix.K, matrix.BLOCK_K, FORMAT), 0.0)
    return codes, scales, located


@triton.jit
def multiply_rows(fetched: "tl.tuple", inputs: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """For each row, the sum over the experts of its product with their fp32 `inputs`, [experts, BLOCK_K]."""
    codes, scales, located = fetched
    experts: tl.constexpr = inputs.shape[0]
    width: tl.constexpr = inputs.shape[1]
    rows: tl.constexpr = codes.shape[0] // experts
    blocks = tl.reshape(inputs, [experts, scales.shape[1], width // scales.shape[1]]) * scales[:, :, None]
    products = tl.reshape(dot_operand(codes).to(tl.float32), [rows, experts, width]) * tl.reshape(
        blocks, [1, experts, width]
    )
    run: tl.constexpr = min(128 // codes.dtype.primitive_bitwidth, width)  # What one thread has loaded in one piece.
    sums = FORMAT.finish(tl.sum(tl.reshape(products, [rows * experts, width // run, run]), 2), located)
    return tl.sum(tl.reshape(sums, [rows, experts * width // run]), 1)


@triton.jit
def cut_rows(fetched: "tl.tuple", RUNS: tl.constexpr, dtype: tl.constexpr, FORMAT: tl.constexpr) -> "tl.tuple":
    """One expert's fetched rows as [RUNS, rows, inputs of a run] in `dtype`, and each run's scale.

    `tl.dot` shares a first axis among the warps. So 16 rows keep all of them busy, each with runs of its own.
    """
    codes, scales, _ = fetched
    runs = tl.permute(tl.reshape(codes, [codes.shape[0], RUNS, codes.shape[1] // RUNS]), (1, 0, 2))
    each = tl.broadcast_to(tl.reshape(scales, [scales.shape[1], 1]), (scales.shape[1], RUNS // scales.shape[1]))
    widened = to_bf16(runs, FORMAT.ptx) if dtype == tl.bfloat16 else dot_operand(runs).to(dtype)
    return widened, tl.reshape(each, [RUNS, 1, 1])
