"""The first of a verify step's two launches, which does all that needs no state."""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, update_bounds
from tilestep.recurrent.gated_delta.gpu.kernel_steps import open_sequence
from tilestep.recurrent.gated_delta.gpu.kernel_update import prefetch_states
from tilestep.recurrent.gated_delta.ring.kernel_ring import find_tokens, prefetch_ring, split
from tilestep.recurrent.gated_delta.ring.kernel_tokens import (
    append_decays,
    append_keys,
    convolve,
    decay_so_far,
    key_filters,
    normalise,
    solve,
    store_past,
    token_gates,
    token_rows,
    value_filter,
)


@triton.jit
def _store_solved(
    operands_ptr: tl.tensor, bases_ptr: tl.tensor, place: tl.tensor, solved: tl.tuple, mask: tl.tensor
) -> None:
    """Store one token's share of a head: its two a in halves, and its two bases."""
    for kind in tl.static_range(2):
        halves, base = split(solved[2 * kind]), solved[2 * kind + 1]
        tl.store(bases_ptr + (place * 2 + kind) * base.shape[0] + tl.arange(0, base.shape[0]), base, mask)
        for half in tl.static_range(2):
            offsets = (place * 4 + 2 * kind + half) * halves[0].shape[0] + tl.arange(0, halves[0].shape[0])
            tl.store(operands_ptr + offsets, halves[half], mask)


@triton.jit
def delta_ring_prepare(
    qkvz: tl.tuple,
    sizes: tl.tuple,
    conv: tl.tuple,
    gates: tl.tuple,
    pool: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    accepted: tl.tuple,
    operands_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    max_conv_accepted: tl.int64,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    SUMS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve a key head of one sequence with its value heads, HEADS at a time, and append its keys and log decays."""
    number, key_head = tl.program_id(0) // sizes.k_heads, tl.program_id(0) % sizes.k_heads
    if PREFETCH:
        early = number - (batch.starts.ptr is not None)
        prefetch_states(sizes, conv, pool, batch, None, early, key_head * sizes.group, sizes.group)
        prefetch_ring(ring, sizes, batch, early, key_head)
    pdl_wait_then_release(PDL)
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, tl.full([], TOKENS, tl.int32)
    )
    first_column = history_column(accepted.ptr, accepted.stride, sequence, batch.num_seqs, max_conv_accepted)
    line, live, _ = open_sequence(batch, None, sequence, start, valid, True)
    if not live:
        return
    oldest, count = find_tokens(ring, line, sequence, live)
    rows = token_rows(batch, start, length, TOKENS)
    history_ptr = conv.pool_ptr + line * conv.line_stride + first_column * conv.column_stride
    q_filter, k_filter = key_filters(conv, sizes, history_ptr, key_head, 1)
    q, q_past = convolve(qkvz, conv, q_filter, rows, PTX)
    k, k_past = convolve(qkvz, conv, k_filter, rows, PTX)
    for first in range(0, sizes.group, HEADS):
        # All loads come before the first store, so that they are in flight together.
        members: tl.tuple = ()
        for member in tl.static_range(HEADS):
            head = key_head * sizes.group + first + member
            v, v_past = convolve(qkvz, conv, value_filter(conv, sizes, history_ptr, head, 1), rows, PTX)
            own_gates = token_gates(gates, sizes, head, rows, PTX)
            members += ((head, v, v_past, own_gates, decay_so_far(ring, (line, head, oldest, count), length)),)
        unit_q, unit_k, pairs = normalise(q, k, sizes, SUMS)
        tl.debug_barrier()  # Every thread must have read the old conv state before another overwrites it.
        for member in tl.static_range(HEADS):
            head, v, v_past, own_gates, total = members[member]
            solved = solve(unit_q, unit_k, pairs, v, own_gates)
            for token in tl.static_range(TOKENS):
                place = (start + token).to(tl.int64) * sizes.v_heads + head
                _store_solved(operands_ptr, bases_ptr, place, solved[token], token < length)
            append_decays(ring, (line, head, oldest, count), total, own_gates, length)
            store_past(conv, line, v_past, length)
        if first == 0:
            append_keys(ring, sizes, (line, key_head * sizes.group, oldest, count), unit_k, length)
            store_past(conv, line, q_past, length)
            store_past(conv, line, k_past, length)
