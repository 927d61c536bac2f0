"""These kernels compute each route as a product of a matrix and a vector, in fp32.

A program loads all of its weights at once, and where it can, before the kernel ahead of it has ended.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep._device.math import narrow, sigmoid
from tilestep._device.pdl import pdl_release, pdl_wait, pdl_wait_then_release, publish_stores
from tilestep.formats.matmul.kernel_vector import fetch_rows, multiply_rows
from tilestep.moe.common.kernel_activations import activate
from tilestep.moe.gpu.kernel_routing import local_experts, read_routes
from tilestep.moe.router.kernel_select import choose_experts

_COUNT_BLOCK = tl.constexpr(128)


@triton.jit
def _load_vector(ptr: tl.tensor, stride: tl.constexpr, matrix: "tl.tuple") -> tl.tensor:
    columns = tl.arange(0, matrix.BLOCK_K)[None, :]
    return tl.load(ptr + columns.to(tl.int64) * stride, mask=columns < matrix.K, other=0.0).to(tl.float32)


@triton.jit
def _fetch_up(matrix: "tl.tuple", expert: tl.tensor, block: tl.tensor, FORMAT: tl.constexpr) -> "tl.tuple":
    """Load the gate rows of a block of outputs, and then its up rows if it has any."""
    first, experts = block * matrix.BLOCK_N, expert + tl.zeros([1], tl.int32)
    rows = tl.minimum(first + tl.arange(0, matrix.BLOCK_N), matrix.N - 1)
    spread: tl.constexpr = 2 if matrix.weights.interleaved else 1
    apart: tl.constexpr = 1 if matrix.weights.interleaved else matrix.weights.gate_rows
    fetched: tl.tuple = (fetch_rows(matrix, experts, first * spread, rows * spread, FORMAT),)
    if apart > 0:
        fetched += (fetch_rows(matrix, experts, first * spread + apart, rows * spread + apart, FORMAT),)
    return fetched


@triton.jit
def _store_up(
    matrix: "tl.tuple",
    fetched: "tl.tuple",
    x: tl.tensor,
    factor: tl.tensor,
    route: tl.tensor,
    block: tl.tensor,
    limit: tl.tensor,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    up = multiply_rows(fetched[1], x, FORMAT) if matrix.weights.gate_rows > 0 else None
    h = activate(multiply_rows(fetched[0], x, FORMAT), up, limit, ACTIVATION, PTX) * factor
    columns = block * matrix.BLOCK_N + tl.arange(0, matrix.BLOCK_N)
    tl.store(matrix.h_ptr + route * matrix.N + columns, h, mask=columns < matrix.N)


@triton.jit
def _count_routes(routes: "tl.tuple", counts_ptr: tl.tensor, counts_stride: tl.tensor) -> None:
    lanes = tl.arange(0, _COUNT_BLOCK)
    for first in range(0, routes.NUM_EXPERTS, _COUNT_BLOCK):
        tl.store(counts_ptr + (first + lanes).to(tl.int64) * counts_stride, 0, mask=first + lanes < routes.NUM_EXPERTS)
    tl.debug_barrier()
    for first in range(0, routes.num_routes, _COUNT_BLOCK):
        experts = read_routes(routes, first + lanes)
        tl.atomic_add(counts_ptr + experts.to(tl.int64) * counts_stride, 1, mask=experts >= 0, sem="relaxed")


@triton.jit
def moe_matvec_up(
    x_ptr: tl.tensor,
    routes: "tl.tuple",
    routed: "tl.tuple",
    shared: "tl.tuple",
    select: "tl.tuple",
    topk_weights_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: tl.int32,
    limit: tl.float32,
    x_stride: tl.int64,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    counts_stride: tl.int64,
    GATE_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    SHARED_FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store h, the activation of w13 x times the route's weight or the shared expert's gate.

    With one token of top-8, 512 outputs and 4 of them to a program, program 0 counts the routes, programs 1-128 have
    the shared expert, and programs 129-256 have the first route. Two routes to one expert each read it.

    With `select`, the programs of one token's routes each take its top-k for themselves, and program 0 stores the ids.
    All do so in the same code, so they cannot disagree.
    """
    program = tl.program_id(0) - 1
    if SHARED_FORMAT is not None:
        shared_programs = num_tokens * ((shared.N + shared.BLOCK_N - 1) // shared.BLOCK_N)
        if (program >= 0) & (program < shared_programs):
            row, part = program % num_tokens, program // num_tokens
            rows = _fetch_up(shared, 0, part, SHARED_FORMAT)
            pdl_wait_then_release(PDL)
            inputs, gate = _load_vector(x_ptr + row * x_stride, 1, shared), 1.0
            if gate_ptr is not None:
                gate = sigmoid(tl.sum(inputs * _load_vector(gate_ptr, GATE_STRIDE, shared), 1), PTX)
            _store_up(shared, rows, inputs, gate, row, part, limit, SHARED_FORMAT, ACTIVATION, PTX)
            return
        program -= shared_programs

    pdl_wait(PDL)
    if select.runs:
        ids, weights = choose_experts(*select.args, tl.zeros([], tl.int32))
        slots, is_token = tl.arange(0, ids.shape[1])[None, :], tl.arange(0, ids.shape[0])[:, None] == 0
        if program < 0:
            tl.store(routes.ids_ptr + tl.broadcast_to(slots, ids.shape), ids, is_token & (slots < routes.TOP_K))
            publish_stores(PDL)
    pdl_release(PDL)
    if program < 0:
        if counts_stride >= 0:
            _count_routes(routes, counts_ptr, counts_stride)
        return
    blocks: tl.constexpr = (routed.N + routed.BLOCK_N - 1) // routed.BLOCK_N
    route, block = program // blocks, program % blocks
    token, slot = route // routes.TOP_K, route % routes.TOP_K
    if select.runs:
        is_own = is_token & (slots == slot)
        expert = local_experts(routes, tl.sum(tl.sum(tl.where(is_own, ids, 0), 1)), token, token == 0)
    else:
        expert = read_routes(routes, route)
    if expert >= 0:
        fetched = _fetch_up(routed, expert, block, FORMAT)
        x = _load_vector(x_ptr + token * x_stride, 1, routed)
        if select.runs:
            weight = tl.sum(tl.sum(tl.where(is_own, weights, 0.0), 1))
        else:
            weight = tl.load(topk_weights_ptr + token * token_stride + slot * slot_stride).to(tl.float32)
        _store_up(routed, fetched, x, weight, route, block, limit, FORMAT, ACTIVATION, PTX)


@triton.jit
def _load_h(matrix: "tl.tuple", routes: tl.tensor, experts: tl.tensor) -> tl.tensor:
    columns = tl.arange(0, matrix.BLOCK_K)[None, :]
    mask = (experts[:, None] >= 0) & (columns < matrix.K)
    return tl.load(matrix.h_ptr + routes[:, None] * matrix.K + columns, mask=mask, other=0.0)


@triton.jit
def moe_matvec_down(
    routes: "tl.tuple",
    routed: "tl.tuple",
    shared: "tl.tuple",
    shared_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    shared_weight_stride: tl.int64,
    out_stride: tl.int64,
    FORMAT: tl.constexpr,
    SHARED_FORMAT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a few outputs of one token, from all of its experts, so no later kernel has to sum them.

    With two tokens and 8 outputs to a program, program 3 has outputs 8-15 of token 1. It takes the token's routes in
    powers of two: 10 routes as 2 and 8. The kernel before it triggers once the ids are complete, so it may read them.
    """
    token, first = tl.program_id(0) % num_tokens, tl.program_id(0) // num_tokens * routed.BLOCK_N
    columns = first + tl.arange(0, routed.BLOCK_N)
    rows = tl.minimum(columns, routed.N - 1)
    pieces: tl.tuple = ()
    for bit in tl.static_range(6):
        if routes.TOP_K >> bit & 1:
            numbers = token * routes.TOP_K + routes.TOP_K % (1 << bit) + tl.arange(0, 1 << bit)
            experts = read_routes(routes, numbers, True)
            pieces += ((numbers, experts, fetch_rows(routed, experts, first, rows, FORMAT)),)
    if SHARED_FORMAT is not None:
        active = load_index(routes.mask_ptr, token, routes.mask_stride, routes.mask_stride >= 0, 1, True) != 0
        own = tl.where(active, 0, -1) + tl.zeros([1], tl.int32)
        fetched = fetch_rows(shared, own, first, rows, SHARED_FORMAT)
    pdl_wait_then_release(PDL)
    inputs: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        inputs += (_load_h(routed, pieces[i][0], pieces[i][1]),)
    y = tl.zeros([routed.BLOCK_N], tl.float32)
    if SHARED_FORMAT is not None:
        y = multiply_rows(fetched, _load_h(shared, token + tl.zeros([1], tl.int32), own), SHARED_FORMAT)
        if shared_weight_ptr is not None:
            y *= tl.load(shared_weight_ptr + token * shared_weight_stride, mask=active, other=0.0).to(tl.float32)
    for i in tl.static_range(len(pieces)):
        y += multiply_rows(pieces[i][2], inputs[i], FORMAT)
    tl.store(out_ptr + token * out_stride + columns, narrow(y, out_ptr.dtype.element_ty), mask=columns < routed.N)
