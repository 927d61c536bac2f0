"""This grouped matmul is for many routes, and weights with a scale for each square block.

Here the routes are the left operand, unlike in `kernel_matmul.py`. A thread then holds two routes, and a product meets
one weight scale, so scaling it takes one fma for each sum. A program also holds a whole group of the first matmul's
results, and quantises them itself.
"""

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep._device.math import dot_operand
from tilestep._device.pdl import pdl_wait_then_release
from tilestep._device.quantize import quantize_last_axis
from tilestep.moe.common.kernel_activations import activate
from tilestep.moe.gpu.kernel_matmul import input_rows, pick_tile, read_tile, read_tile_routes


@triton.jit
def _add_block(
    acc: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    codes: "tl.tuple",
    scales: "tl.tuple",
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Add the product with one block of weights. `row` and `column` count blocks."""
    side: tl.constexpr = inputs.shape[1]
    lanes = tl.arange(0, side)
    corner = codes[0] + (row * codes[1] + column * codes[2]) * side
    block = tl.load(corner + (lanes[None, :] * codes[1] + lanes[:, None] * codes[2]))
    scale = tl.load(scales[0] + row * scales[1] + column * scales[2]).to(tl.float32)
    product = tl.dot(dot_operand(inputs), dot_operand(block))
    return tl.fma(product, tl.broadcast_to((input_scales * scale)[:, None], acc.shape), acc)


@triton.jit
def _run_tile(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    input_stride: tl.tensor,
    codes: "tl.tuple",
    scales: "tl.tuple",
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    routes: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_pair: tl.tensor,
    steps: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    live, lanes = tl.arange(0, routes.shape[0]) < count, tl.arange(0, SIDE)[None, :]
    input_ptrs, out_ptrs = input_ptr + rows[:, None] * input_stride + lanes, out_ptr + routes[:, None] * N + lanes
    tl.assume(steps > 0)
    for index in tl.range(PAIRS, flatten=PAIRS > 1):
        pair = first_pair + index
        left_row = 2 * pair if ACTIVATION is None else pair
        right_row = left_row + (1 if ACTIVATION is None else N // SIDE)
        left, right = tl.zeros(input_ptrs.shape, tl.float32), tl.zeros(input_ptrs.shape, tl.float32)
        for column in range(steps):
            inputs = tl.load(input_ptrs + column * SIDE, mask=live[:, None], other=0.0)
            input_scales = tl.load(input_scales_ptr + rows * (K // SIDE) + column, mask=live, other=0.0)
            left = _add_block(left, inputs, input_scales, codes, scales, left_row, column)
            right = _add_block(right, inputs, input_scales, codes, scales, right_row, column)
        if ACTIVATION is None:
            tl.store(out_ptrs + left_row * SIDE, left, mask=live[:, None])
            tl.store(out_ptrs + right_row * SIDE, right, mask=live[:, None])
        else:
            h, h_scales = quantize_last_axis(activate(left, right, limit, ACTIVATION, PTX), out_ptr.dtype.element_ty)
            tl.store(out_ptrs + pair * SIDE, h, mask=live[:, None])
            tl.store(out_scales_ptr + routes * (N // SIDE) + pair, h_scales, mask=live)


@triton.jit
def moe_prefill_matmul(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    weights: "tl.tuple",
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    first_shared_route: tl.int32,
    steps: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    SIDE: tl.constexpr,
    N_BLOCKS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUP_M: tl.constexpr,
    MAX_HALVINGS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply as `moe_matmul` does. A program takes one tile of routes and PAIRS pairs of SIDE weight rows in turn.

    With an ACTIVATION a pair is SIDE gate rows and their up rows, and otherwise two neighbouring blocks of rows. With
    N = 512, SIDE = 128 and PAIRS = 1, a tile of w13 has 4 programs, and the second takes rows 128-255 and 640-767.

    `steps` is K / SIDE. As a constant it would let the compiler unroll a short loop, and run out of registers.
    """
    pdl_wait_then_release(PDL)
    tile, block = pick_tile(None, max_tiles, N_BLOCKS, GROUP_M)
    expert_id, count = read_tile(tiles_ptr, tile, num_routes, BLOCK_M)
    if count <= 0:
        return

    codes = locate_part(weights.parts[0], weights.table_ptr, expert_id)
    scales = locate_part(weights.parts[1], weights.table_ptr, expert_id)
    for halvings in tl.static_range(MAX_HALVINGS + 1):
        if (halvings == 0 or count <= BLOCK_M >> halvings) and (
            halvings == MAX_HALVINGS or count > BLOCK_M >> (halvings + 1)
        ):
            routes = read_tile_routes(tile_routes_ptr, tile * BLOCK_M, BLOCK_M >> halvings)
            rows = input_rows(routes, expert_id, first_shared_route, ROUTES_PER_INPUT)
            _run_tile(
                input_ptr, input_scales_ptr, input_stride, codes, scales, out_ptr, out_scales_ptr, routes.to(tl.int64),
                rows, count, block * PAIRS, steps, limit, ACTIVATION, N, K, SIDE, PAIRS, PTX,
            )  # fmt: skip
