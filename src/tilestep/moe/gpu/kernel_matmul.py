"""One grouped matmul serves every format. A program takes BLOCK_N rows of one expert and one tile of its routes.

The weights are the left operand. A matrix instruction wants at least 64 rows there and takes as few as 8 columns on
the right, so a handful of tokens wastes little.
"""

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part, peer_offset
from tilestep._device.pdl import pdl_release, pdl_wait, pdl_wait_then_release
from tilestep.formats.matmul.kernel_tiled import multiply_tile
from tilestep.moe.common.kernel_activations import activate


@triton.jit
def pick_tile(
    first_program: tl.tensor, max_tiles: tl.tensor, N_BLOCKS: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's tile of routes and its block of weight rows.

    With GROUP_M = 2 and two blocks, programs 0-3 take (tile, block) = (0, 0), (1, 0), (0, 1), (1, 1). Tiles of one
    expert are adjacent in the list, so the two that run side by side often share their weights.
    """
    program = tl.program_id(0) if first_program is None else tl.program_id(0) - first_program
    group, within = program // (GROUP_M * N_BLOCKS), program % (GROUP_M * N_BLOCKS)
    if GROUP_M == 1:
        # Of five tiles, take 0, 4, 1, 3, 2. The unused ones are at the end of the list, and each still costs the time
        # to start its programs. Mixed in among the used ones, that time is hidden.
        tile, block = tl.where(group % 2 == 0, group // 2, max_tiles - 1 - group // 2), within
    else:
        size = tl.minimum(max_tiles - group * GROUP_M, GROUP_M)
        tile, block = group * GROUP_M + within % size, within // size
    return tile, block


@triton.jit
def read_tile(
    tiles_ptr: tl.tensor, tile: tl.tensor, num_routes: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the tile's expert and its number of routes. With no list, expert 0 takes every route."""
    if tiles_ptr is None:
        expert_id, count = tile * 0, num_routes - tile * BLOCK_M
    else:
        # These bypass the L1 cache, since they may run before the wait that would refresh it.
        expert_id = tl.load(tiles_ptr + 2 * tile, cache_modifier=".cg")
        count = tl.load(tiles_ptr + 2 * tile + 1, cache_modifier=".cg")
    return expert_id, count


@triton.jit
def read_tile_routes(tile_routes_ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, COUNT)
    return places if tile_routes_ptr is None else tl.load(tile_routes_ptr + places, cache_modifier=".cg")


@triton.jit
def input_rows(
    routes: tl.tensor, expert_id: tl.tensor, first_shared_route: tl.tensor, ROUTES_PER_INPUT: tl.constexpr
) -> tl.tensor:
    """Return the row of inputs that each route reads. A shared expert that is listed has one route for each token."""
    rows = (routes.to(tl.uint32) // ROUTES_PER_INPUT).to(tl.int32)
    if first_shared_route is not None:
        rows = tl.where(expert_id < 0, routes - first_shared_route, rows)
    return rows.to(tl.uint32).to(tl.int64)


@triton.jit
def _weight_rows(
    block: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Return the weight rows of a block. Past the last output they repeat it, so that loads need no mask."""
    lanes = tl.arange(0, BLOCK_N)
    if GATED:
        # With N = 512, block 0 is rows 0-7, 512-519, 8-15, 520-527 and so on. Rows that are eight apart in a tile
        # accumulate in the same thread, so each thread ends up with a gate and its own up.
        rows = block * (BLOCK_N // 2) + lanes // 16 * 8 + lanes % 8
    else:
        rows = block * BLOCK_N + lanes
    if N % BLOCK_N != 0:
        rows = tl.minimum(rows, N - 1)
    if INTERLEAVED:
        rows = 2 * rows + lanes // 8 % 2
    elif GATED:
        rows += lanes // 8 % 2 * N
    return rows.to(tl.int64)


@triton.jit
def _activate_pairs(z: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Undo the order of `_weight_rows`, and turn each gate and its up into one value."""
    rows: tl.constexpr = z.shape[0]
    routes: tl.constexpr = z.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(z, [rows // 16, 2, 8, routes]), (0, 2, 3, 1)))
    return tl.reshape(activate(gate, up, limit, ACTIVATION, PTX), [rows // 2, routes])


@triton.jit
def _run_tile(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    input_stride: tl.tensor,
    expert: "tl.tuple",
    row_starts: "tl.tuple",
    biases: tl.tensor,
    out_ptrs: tl.tensor,
    out_mask: tl.tensor,
    shifts_ptr: tl.tensor,
    routes_per_rank: tl.tensor,
    routes: tl.tensor,
    inputs: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    loop: "tl.tuple",
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    PTX: tl.constexpr,
    KEEP_IN_L2: tl.constexpr,
) -> None:
    """Multiply, scale and store, for the first `count` of `routes`. `inputs` has the row that each one reads."""
    live = tl.arange(0, routes.shape[0]) < count
    # Loading the scales first hides their latency, where there are registers to spare and nothing to wait for.
    scales_first: tl.constexpr = routes.shape[0] <= 32 and loop.PREFETCH_STEPS == 0
    row_scaled: tl.constexpr = input_scales_ptr is not None and loop.INPUT_GROUP_SIZE == 0
    if row_scaled and scales_first:
        input_scales = tl.load(input_scales_ptr + inputs, mask=live, other=0.0)
    if loop.INPUT_GROUP_SIZE:
        group_scale_ptrs = input_scales_ptr + inputs * ((loop.K + loop.INPUT_GROUP_SIZE - 1) // loop.INPUT_GROUP_SIZE)
    else:
        group_scale_ptrs = None
    acc = multiply_tile(
        row_starts, input_ptr + inputs * input_stride, group_scale_ptrs, live, FORMAT, loop.K, loop.INPUT_GROUP_SIZE,
        loop.BLOCK_K, loop.PREFETCH_STEPS, loop.LOOP_STAGES, loop.UNROLL,
    )  # fmt: skip
    if row_scaled and not scales_first:
        input_scales = tl.load(input_scales_ptr + inputs, mask=live, other=0.0)
    result = FORMAT.finish(acc, expert)
    if row_scaled:
        result *= input_scales[None, :]
    if biases is not None:
        result += biases.to(tl.float32)[:, None]
    if GATED:
        result = _activate_pairs(result, limit, ACTIVATION, PTX)
    elif ACTIVATION is not None:
        result = activate(result, None, limit, ACTIVATION, PTX)
    if shifts_ptr is None:
        places = routes.to(tl.int64)[None, :] * N
    else:
        home = peer_offset(out_ptrs, shifts_ptr, routes // routes_per_rank, live)
        places = (home + (routes % routes_per_rank).to(tl.int64) * N)[None, :]
    tl.store(
        out_ptrs[:, None] + places,
        result,
        mask=out_mask[:, None] & live[None, :],
        eviction_policy="evict_last" if KEEP_IN_L2 else "",
    )


@triton.jit
def moe_matmul(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    weights: "tl.tuple",
    bias: "tl.tuple",
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    routes_per_rank: tl.int32,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    first_program: tl.int32,
    first_shared_route: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    loop: "tl.tuple",
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    WAIT_FIRST: tl.constexpr,
    N_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUP_M: tl.constexpr,
    KEEP_IN_L2: tl.constexpr,
    MAX_HALVINGS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store out[route] = ACTIVATION(input[route // ROUTES_PER_INPUT] . weight[expert]^T + bias[expert]).

    N counts outputs, so a GATED weight has 2 N rows. With N = 512, BLOCK_N = 64 and a list of 10 tiles, the grid is
    10 x 16 programs. Each multiplies 32 gate rows and their 32 up rows by its tile's routes, BLOCK_K inputs at a time,
    and stores 32 outputs for each route. With `shifts`, each `routes_per_rank` results go to another rank's window.
    `first_program` is None, unless the grid begins with that many programs of another matmul.
    """
    if WAIT_FIRST:
        pdl_wait_then_release(PDL)
    else:
        pdl_release(PDL)  # The pipeline has checked that the tile list is complete, so it may be read at once.
    outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile, block = pick_tile(first_program, max_tiles, N_BLOCKS, GROUP_M)
    expert_id, count = read_tile(tiles_ptr, tile, num_routes, BLOCK_M)
    routes: tl.tuple = ()
    for halvings in tl.static_range(MAX_HALVINGS + 1):
        routes += (read_tile_routes(tile_routes_ptr, tile * BLOCK_M, BLOCK_M >> halvings),)
    if not WAIT_FIRST:
        if loop.PREFETCH_STEPS == 0 or count <= 0:
            pdl_wait(PDL)
    if count <= 0:
        return

    rows = _weight_rows(block, N, BLOCK_N, GATED, weights.interleaved)
    expert, biases = FORMAT.locate(weights, expert_id, rows, FORMAT), None
    if bias is not None:
        bias_ptr, bias_stride, _ = locate_part(bias, weights.table_ptr, expert_id)
        biases = tl.load(bias_ptr + rows * bias_stride)
    columns = block * outputs + tl.arange(0, outputs)
    # A tile takes the narrowest product that holds its routes: 40 routes in a tile of 128 take one of 64.
    for halvings in tl.static_range(MAX_HALVINGS + 1):
        if (halvings == 0 or count <= BLOCK_M >> halvings) and (
            halvings == MAX_HALVINGS or count > BLOCK_M >> (halvings + 1)
        ):
            row_starts = FORMAT.find_rows(expert, rows)
            inputs = input_rows(routes[halvings], expert_id, first_shared_route, ROUTES_PER_INPUT)
            _run_tile(
                input_ptr, input_scales_ptr, input_stride, expert, row_starts, biases, out_ptr + columns, columns < N,
                shifts_ptr, routes_per_rank, routes[halvings], inputs, count, limit, loop, FORMAT, ACTIVATION, N,
                GATED, PTX, KEEP_IN_L2,
            )  # fmt: skip
