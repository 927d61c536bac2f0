"""Each of the GPU's kernels for a whole block calls those of several stages, with their arguments as tuples.

A stage that needs the results of several programs is run by whichever of those finishes last. Each program adds one
to a counter once it has stored, so no program ever waits for another, and the sums keep their order.
"""

import triton
import triton.language as tl

from tilestep._device.cache import discard_rows
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.moe.common.kernel_combine import sum_routes
from tilestep.moe.common.kernel_quantize import quantize_rows
from tilestep.moe.gpu.kernel_matmul import moe_matmul, pick_tile, read_tile, read_tile_routes
from tilestep.moe.gpu.kernel_routing import COUNTER_STRIDE, list_shared_routes, moe_prepare, quantize_token
from tilestep.moe.router.kernel_logits import gate_token
from tilestep.moe.router.kernel_select import router_select

_ZEROED_BLOCK = tl.constexpr(256)


@triton.jit
def moe_block_prepare(
    prepare: "tl.tuple",
    select: "tl.tuple",
    gate: "tl.tuple",
    quantize_for_shared: "tl.tuple",
    list_shared: "tl.tuple",
    arrivals_ptr: tl.tensor,
    num_counters: tl.int32,
    PDL: tl.constexpr,
) -> None:
    """Run `moe_prepare`, after some more work in each program. All but `prepare` are `OptionalCall`s.

    For 4 tokens the grid is 1 + 4 programs. Program 0 zeroes the matmuls' counters, takes the top-k of all four tokens
    and groups their routes. Program 1 gates and quantises token 0, and lists all four for the shared expert.
    """
    pdl_wait_then_release(PDL)
    if tl.program_id(0) == 0:
        for first in range(0, num_counters, _ZEROED_BLOCK):
            counters = first + tl.arange(0, _ZEROED_BLOCK)
            tl.store(arrivals_ptr + counters * COUNTER_STRIDE, 0, mask=counters < num_counters)
        if select.runs:
            router_select(*select.args)
            tl.debug_barrier()
    else:
        if gate.runs:
            gate_token(*gate.args, tl.program_id(0) - 1)
        if quantize_for_shared.runs:
            quantize_token(*quantize_for_shared.args, tl.program_id(0) - 1)
        if list_shared.runs:
            list_shared_routes(*list_shared.args, tl.program_id(0) - 1)
    moe_prepare(*prepare)


@triton.jit
def _is_last(arrivals_ptr: tl.tensor, counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Return whether all the other `programs` of this counter have stored. If so, their stores are visible."""
    tl.debug_barrier()  # One thread makes the atomic, and its release must cover the stores of all.
    last = tl.atomic_add(arrivals_ptr + counter * COUNTER_STRIDE, 1, sem="acq_rel") == programs - 1
    tl.debug_barrier()
    return last


@triton.jit
def requantize_when_last(
    arrivals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    quantized_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    first_counter: tl.int32,
    first_program: tl.int32,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    N: tl.constexpr,
    N_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUP_M: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CHUNK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    DISCARD: tl.constexpr,
) -> None:
    """The last of a tile's N_BLOCKS programs quantises the tile's rows of `out`, CHUNK_M at a time."""
    tile, _ = pick_tile(first_program, max_tiles, N_BLOCKS, GROUP_M)
    _, count = read_tile(tiles_ptr, tile, num_routes, BLOCK_M)
    if count > 0:
        if _is_last(arrivals_ptr, first_counter + tile, N_BLOCKS):
            for first in range(0, tl.minimum(count, BLOCK_M), CHUNK_M):
                live = first + tl.arange(0, CHUNK_M) < count
                routes = read_tile_routes(tile_routes_ptr, tile * BLOCK_M + first, CHUNK_M).to(tl.int64)
                quantize_rows(out_ptr + routes * N, quantized_ptr, scales_ptr, routes, live, N, GROUP_SIZE, BLOCK)
                if DISCARD:
                    discard_rows(out_ptr + routes * N, live, 0, N, BLOCK)


@triton.jit
def combine_when_last(
    combine: "tl.tuple",
    arrivals_ptr: tl.tensor,
    first_counter: tl.int32,
    first_program: tl.int32,
    max_tiles: tl.int32,
    all_tiles: tl.int32,
    num_tokens: tl.int32,
    N_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    TOKENS_BLOCK: tl.constexpr,
) -> None:
    """A block of columns has a program in each of `all_tiles`, used or not. The last sums it for every token."""
    _, block = pick_tile(first_program, max_tiles, N_BLOCKS, GROUP_M)
    if _is_last(arrivals_ptr, first_counter + block, all_tiles):
        tokens = tl.minimum(tl.arange(0, TOKENS_BLOCK), num_tokens - 1).to(tl.int64)  # Spare lanes repeat the last.
        sum_routes(*combine, tokens[:, None], block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :])


@triton.jit
def _run_program(matmul: "tl.tuple", requantize: "tl.tuple", combine: "tl.tuple") -> None:
    moe_matmul(*matmul)
    if requantize.runs:
        requantize_when_last(*requantize.args)
    if combine.runs:
        combine_when_last(*combine.args)


@triton.jit
def moe_block_matmul(routed: "tl.tuple", shared: "tl.tuple", shared_programs: tl.int32) -> None:
    """Run one projection of the shared expert and of the routed ones, each with its own format and tiles.

    With one token of top-8 and 16 blocks of outputs, programs 0-15 are the shared expert's and 16-143 the routed ones'.
    """
    if shared_programs is not None:
        if tl.program_id(0) < shared_programs:
            _run_program(*shared)
            return  # With an `else`, Triton could not inline a callee that returns early.
    _run_program(*routed)
