"""FUSED_MC2 adds these kernels to the single-device stages. `methods/fused.py` has the protocol."""

import time

import triton
import triton.language as tl

from tilestep._device.addresses import peer_offset
from tilestep._device.indexing import load_index
from tilestep._device.pdl import pdl_wait_then_release
from tilestep._runtime.triton_compat import is_interpreting
from tilestep.moe.common.kernel_quantize import quantize_rows
from tilestep.moe.gpu.kernel_routing import read_routes
from tilestep.moe.parallel import windows

_TAG_BITS, _LATE, _DIFFERENT = map(tl.constexpr, (windows.TAG_BITS, windows.LATE, windows.DIFFERENT))

# An arrival is a plain store and a poll a plain load. Over PCIe, peers' atomics are not atomic with each other, and a
# poll that wrote its value back could undo an arrival.
if is_interpreting():

    def _nanoseconds() -> tl.tensor:
        return tl.full([], time.monotonic_ns(), tl.int64)

    def _store_release(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
        tl.store(ptrs, value, mask=mask)

    def _load_acquire(ptrs: tl.tensor) -> tl.tensor:
        return tl.load(ptrs)

else:

    @triton.jit
    def _nanoseconds() -> tl.tensor:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def _store_release(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
        store: tl.constexpr = (
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0; }"
        )
        tl.inline_asm_elementwise(
            store, "=r,l,l,r,~{memory}", [ptrs.to(tl.int64), value, mask.to(tl.int32)], tl.int32, False, 1
        )

    @triton.jit
    def _load_acquire(ptrs: tl.tensor) -> tl.tensor:
        load: tl.constexpr = "ld.acquire.sys.global.b64 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=l,l,~{memory}", [ptrs.to(tl.int64)], tl.int64, False, 1)


@triton.jit
def ep_send(
    x_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    route_weights_ptr: tl.tensor,
    batch: "tl.tuple",
    first_row: tl.int32,
    shared_owner: tl.int32,
    x_stride: tl.int64,
    weights_token_stride: tl.int64,
    weights_slot_stride: tl.int64,
    EXPERTS_PER_RANK: tl.constexpr,
    WORLD_SIZE: tl.constexpr,
    SHARED_RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_BLOCK: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill one token's row in one rank's window: its routes always, and its values if any route goes there.

    With two ranks of 4 rows, program 5 is token 2 for rank 1. If we are rank 1 too, it fills row 4 + 2 of that window.
    The programs for rank 0 also note each route's owner and weight, for the combine.
    """
    pdl_wait_then_release(PDL)
    token, rank = tl.program_id(0) // WORLD_SIZE, tl.program_id(0) % WORLD_SIZE
    real, slots = token * batch.TOP_K < batch.num_routes, tl.arange(0, SLOTS_BLOCK)
    routed = real & (slots < batch.TOP_K)
    physical = read_routes(batch, tl.where(routed, token * batch.TOP_K + slots, batch.num_routes))
    owners = tl.where(physical >= 0, physical // EXPERTS_PER_RANK + SHARED_RANKS, -1)
    if SHARED_RANKS > 0:
        active = real & (load_index(batch.mask_ptr, token, batch.mask_stride, real & (batch.mask_stride >= 0), 1) != 0)
        owners = tl.where(active & (slots == batch.TOP_K), shared_owner, owners)
    if rank == 0:
        weight_ptrs = (
            topk_weights_ptr + token.to(tl.int64) * weights_token_stride + slots.to(tl.int64) * weights_slot_stride
        )
        route_weights = tl.where(routed, tl.load(weight_ptrs, mask=routed).to(tl.float32), 1.0)
        tl.store(route_weights_ptr + token * SLOTS + slots, route_weights, mask=real & (slots < SLOTS))
        tl.store(owners_ptr + token * SLOTS + slots, owners, mask=real & (slots < SLOTS))

    row = (first_row + token).to(tl.int64)
    experts = tl.where(owners == rank, tl.maximum(physical, 0) % EXPERTS_PER_RANK, -1)
    tl.store(
        experts_ptr + peer_offset(experts_ptr, shifts_ptr, rank, True) + row * SLOTS + slots,
        experts,
        mask=slots < SLOTS,
    )
    if tl.max(experts) >= 0:
        one = tl.arange(0, 1)
        quantize_rows(
            x_ptr + (token + one).to(tl.int64) * x_stride,
            tokens_ptr + peer_offset(tokens_ptr, shifts_ptr, rank, True),
            scales_ptr + peer_offset(scales_ptr, shifts_ptr, rank, True),
            row + one, one == 0, HIDDEN, GROUP_SIZE, HIDDEN_BLOCK,
        )  # fmt: skip


@triton.jit
def ep_handshake(
    state_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    missing_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    route_weights_ptr: tl.tensor,
    num_routes: tl.int32,
    rank: tl.int32,
    tag: tl.int32,
    timeout_ns: tl.int64,
    WORLD_SIZE: tl.constexpr,
    RANKS_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Publish all that the kernels before this one wrote, and wait until every other rank has done the same.

    It is one program. At its fifth handshake, rank 1 writes (5, tag) into entry 1 of every peer's `arrivals`, and polls
    its own until every other entry has reached 5.

    That count, the epoch, lives on the device, since a graph would freeze one from the host. After a timeout, or a peer
    with another tag, nothing waits again, nothing more reaches a peer, and every route's weight becomes NaN.
    """
    pdl_wait_then_release(PDL)
    epoch, failed = tl.load(state_ptr) + 1, tl.load(state_ptr + 1) != 0
    peers = tl.arange(0, RANKS_BLOCK)
    others = (peers < WORLD_SIZE) & (peers != rank)
    if not failed:
        late, different = others, peers < 0
        theirs = arrivals_ptr + peer_offset(arrivals_ptr, shifts_ptr, peers, late) + rank
        _store_release(theirs, (epoch << _TAG_BITS) + tag, late)
        deadline = _nanoseconds() + timeout_ns
        waiting = tl.max(late.to(tl.int32)) > 0
        while waiting:
            # The clock is read before the poll, so that time spent descheduled is not held against a peer. The
            # reduction makes every thread leave the loop together.
            expired = tl.max(tl.where(late, _nanoseconds() - deadline, 0)) > 0
            arrivals = _load_acquire(arrivals_ptr + tl.minimum(peers, WORLD_SIZE - 1))
            arrived = late & (arrivals >> _TAG_BITS >= epoch)
            # At the second handshake, a peer may have gone on to its next call.
            different |= arrived & (epoch % 2 == 1) & (arrivals - (arrivals >> _TAG_BITS << _TAG_BITS) != tag)
            late &= ~arrived
            absent = tl.max(late.to(tl.int32)) > 0
            waiting = absent & (expired == 0)
        failed = tl.max((late | different).to(tl.int32)) > 0
        tl.store(missing_ptr + peers, tl.where(late, _LATE, _DIFFERENT), mask=late | different)
        tl.debug_barrier()
        tl.store(state_ptr, epoch)
        tl.store(state_ptr + 1, failed.to(tl.int64))
    if failed:
        tl.store(shifts_ptr + peers, 0, mask=others)  # A slow peer may yet read what is in its window.
        for first in range(0, num_routes, RANKS_BLOCK):
            tl.store(route_weights_ptr + first + peers, float("nan"), mask=first + peers < num_routes)
            tl.store(owners_ptr + first + peers, 0, mask=first + peers < num_routes)
