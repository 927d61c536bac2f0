"""The kernels that FUSED_MC2 adds to the single-device stages. `fused.py` has the protocol."""

import time

import triton
import triton.language as tl

from tilestep._core.kernel_steps import load_index, take_turn
from tilestep.moe.kernel_addresses import peer_offset
from tilestep.moe.kernel_quantize import quantize_rows
from tilestep.moe.kernel_routing import read_routes
from tilestep.moe.parallel import windows

_TAG_BITS, _LATE, _DIFFERENT = map(tl.constexpr, (windows.TAG_BITS, windows.LATE, windows.DIFFERENT))

if triton.knobs.runtime.interpret:

    def _nanoseconds() -> tl.tensor:
        return tl.full([], time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _nanoseconds() -> tl.tensor:
        return tl.extra.cuda.globaltimer()


@triton.jit
def ep_send(
    x_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    total: tl.int32,
    first_row: tl.int32,
    shared_owner: tl.int32,
    x_stride: tl.int64,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int64,
    mask_stride: tl.int64,
    weights_token_stride: tl.int64,
    weights_slot_stride: tl.int64,
    EXPERTS: tl.constexpr,
    PER_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    SHARED_RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Fill one token's row in one rank's window: its routes always, and its values if any route goes there.

    The programs for rank 0 also note each route's owner and weight, for the combine.
    """
    take_turn(CHAINED)
    token, rank = tl.program_id(0) // RANKS, tl.program_id(0) % RANKS
    real, slots = token * TOP_K < total, tl.arange(0, SLOTS_BLOCK)
    routed = real & (slots < TOP_K)
    physical = read_routes(
        ids_ptr, token_stride, slot_stride, map_ptr, map_stride, map_size, mask_ptr, mask_stride,
        tl.where(routed, token * TOP_K + slots, total), total, EXPERTS, TOP_K,
    )  # fmt: skip
    owners = tl.where(physical >= 0, physical // PER_RANK + SHARED_RANKS, -1)
    if SHARED_RANKS > 0:
        active = real & (load_index(mask_ptr, token, mask_stride, real & (mask_stride >= 0), 1) != 0)
        owners = tl.where(active & (slots == TOP_K), shared_owner, owners)
    if rank == 0:
        weight_ptrs = weights_ptr + token.to(tl.int64) * weights_token_stride + slots.to(tl.int64) * weights_slot_stride
        factors = tl.where(routed, tl.load(weight_ptrs, mask=routed).to(tl.float32), 1.0)
        tl.store(factors_ptr + token * SLOTS + slots, factors, mask=real & (slots < SLOTS))
        tl.store(owners_ptr + token * SLOTS + slots, owners, mask=real & (slots < SLOTS))

    row = (first_row + token).to(tl.int64)
    experts = tl.where(owners == rank, tl.maximum(physical, 0) % PER_RANK, -1)
    tl.store(
        experts_ptr + peer_offset(experts_ptr, shifts_ptr, rank, True) + row * SLOTS + slots,
        experts,
        mask=slots < SLOTS,
    )
    if tl.max(experts) >= 0:
        one = tl.arange(0, 1)
        quantize_rows(
            x_ptr + (token + one).to(tl.int64) * x_stride,
            tokens_ptr + peer_offset(tokens_ptr, shifts_ptr, rank, True) + (row + one) * HIDDEN,
            scales_ptr + peer_offset(scales_ptr, shifts_ptr, rank, True) + row + one,
            one == 0, HIDDEN, HIDDEN_BLOCK,
        )  # fmt: skip


@triton.jit
def ep_handshake(
    state_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    missing_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    routes: tl.int32,
    rank: tl.int32,
    tag: tl.int32,
    timeout_ns: tl.int64,
    RANKS: tl.constexpr,
    RANKS_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Publish all that the kernels before this one wrote, and wait until every other rank has done the same.

    The count of handshakes lives on the device, since a host's would freeze in a graph. After a timeout, or a peer with
    another tag, nothing waits again, nothing more reaches a peer, and every route's weight becomes NaN.
    """
    take_turn(CHAINED)
    turn, failed = tl.load(state_ptr) + 1, tl.load(state_ptr + 1) != 0
    peers = tl.arange(0, RANKS_BLOCK)
    others = (peers < RANKS) & (peers != rank)
    if not failed:
        late, different = others, peers < 0
        theirs = arrivals_ptr + peer_offset(arrivals_ptr, shifts_ptr, peers, late) + rank
        tl.atomic_xchg(theirs, (turn << _TAG_BITS) + tag, mask=late, sem="release", scope="sys")
        deadline = _nanoseconds() + timeout_ns
        waiting = tl.max(late.to(tl.int32)) > 0
        while waiting:
            # Before the poll, so that time spent descheduled is not held against a peer. By a reduction, so that
            # every thread leaves the loop together.
            expired = tl.max(tl.where(late, _nanoseconds() - deadline, 0)) > 0
            arrivals = tl.atomic_add(arrivals_ptr + peers, 0, mask=late, sem="acquire", scope="sys")
            arrived = late & (arrivals >> _TAG_BITS >= turn)
            # At the second handshake, a peer may have gone on to its next call.
            different |= arrived & (turn % 2 == 1) & (arrivals - (arrivals >> _TAG_BITS << _TAG_BITS) != tag)
            late &= ~arrived
            absent = tl.max(late.to(tl.int32)) > 0
            waiting = absent & (expired == 0)
        failed = tl.max((late | different).to(tl.int32)) > 0
        tl.store(missing_ptr + peers, tl.where(late, _LATE, _DIFFERENT), mask=late | different)
        tl.debug_barrier()
        tl.store(state_ptr, turn)
        tl.store(state_ptr + 1, failed.to(tl.int64))
    if failed:
        tl.store(shifts_ptr + peers, 0, mask=others)  # A slow peer may yet read what is in its window.
        for first in range(0, routes, RANKS_BLOCK):
            tl.store(factors_ptr + first + peers, float("nan"), mask=first + peers < routes)
            tl.store(owners_ptr + first + peers, 0, mask=first + peers < routes)
