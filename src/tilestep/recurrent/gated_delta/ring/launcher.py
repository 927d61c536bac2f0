"""Turning the ring's calls into launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import TensorSpec, exact
from tilestep._runtime.launch import Early, Fixed, Launch, Vector, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.recurrent.common.operands import bind_conv, pool_strides
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.gpu.operands import Matrix, Pool, bind, bind_batch, bind_pool, bind_sizes
from tilestep.recurrent.gated_delta.ring.arguments import AcceptCall, FlushCall, UpdateCall
from tilestep.recurrent.gated_delta.ring.kernel_apply import delta_ring_apply
from tilestep.recurrent.gated_delta.ring.kernel_decode import delta_ring_decode
from tilestep.recurrent.gated_delta.ring.kernel_prepare import delta_ring_prepare
from tilestep.recurrent.gated_delta.ring.kernel_upkeep import delta_ring_accept, delta_ring_flush, delta_ring_reset
from tilestep.recurrent.gated_delta.ring.kernel_verify import delta_ring_verify
from tilestep.recurrent.gated_delta.tiles import DeltaShape, RingTiles, block_of

_ACCEPT_CHANNELS = 1024
_FOLDED_AT_ONCE = 64  # The columns of a state, in a step of one launch.
_SOLVED_AT_ONCE = 16  # Tokens times value heads. More would not fit a thread's registers.


class Ring(NamedTuple):
    """A `StateRing` and the caller's schedule. In its pools, `v_stride` is that of the rows."""

    updates: Pool
    keys: Pool
    log_decays: Pool
    cursors: Matrix
    positions: Vector
    flush: Vector
    ROWS: Fixed
    WINDOW: Fixed
    BLOCK: Fixed  # The tokens in a tile.
    CHUNK: Fixed  # The columns of a state that are rebuilt at a time.


def plan_update(call: UpdateCall, target: Target) -> Pipeline:
    """Plan a step, and compile it for the other size class too."""
    return (_plan_scheduled if call.cursors is None else _plan_with_cursors)(call, target)


def _plan_scheduled(call: UpdateCall, target: Target) -> Pipeline:
    heads, pipeline = call.weights._heads, Pipeline(target, call.qkvz.device, call.settled)
    shape = DeltaShape(heads, call.updates.element_size())
    tiles, cluster = shape.ring_decode_tiles(target), shape.cluster(target)
    args = {**bind(call.plain, target), "ring": _bind_ring(call, _FOLDED_AT_ONCE, call.write_positions, call.flush)}
    grid = (call.plain.batch.num_segments * heads.num_k_heads,)
    for few in (False, True):
        settled = call.settled and few and cluster == heads.group
        own = {"PREFETCH": few and target.supports_pdl, "SETTLED": settled, "CLUSTER": cluster}
        own["FIRST_WAVE"] = 2 * target.cores // (heads.num_k_heads * cluster) * (target.supports_pdl and not few)
        early = _settled(args) if settled else Early(racing=_pointers(call.state_indices))
        registers = None if few else tiles.registers
        options: Any = {"wait": Wait.BEFORE_TRIGGER, "early": early, "registers": registers, "cluster": cluster}
        pipeline.variants.append(Launch(delta_ring_decode, grid, args | own, tiles.warps, **options))
    pipeline.add(pipeline.variants[bool(call.plain.batch.num_seqs * (heads.num_k_heads * cluster) <= target.cores)])
    return pipeline


def _plan_with_cursors(call: UpdateCall, target: Target) -> Pipeline:
    plain, heads, pipeline = call.plain, call.weights._heads, Pipeline(target, call.qkvz.device, call.settled)
    tiles, tokens, places = _tiles(call, target), plain.longest, plain.num_tokens * heads.num_v_heads
    most = min(_SOLVED_AT_ONCE // tokens, 4)
    args = {
        **bind(plain, target),
        "ring": _bind_ring(call, tiles.chunk),
        "accepted": _vector(call.num_accepted_elsewhere),
        "max_conv_accepted": max_accepted(call.conv_states, call.weights.conv_weight),
        "operands_ptr": pipeline.scratch(torch.bfloat16, places * (4 * block_of(heads.head_k_dim))),
        "bases_ptr": pipeline.scratch(torch.float32, places * (2 * block_of(heads.head_v_dim))),
        "TOKENS": tokens,
        "HEADS": max(count for count in range(1, most + 1) if heads.group % count == 0),
        "SUMS": next_pow2(tokens * (tokens + 2)),
        "STAGES": tiles.stages,
    }
    launches: dict[bool, tuple[Launch, ...]] = {
        few: (_prepare(call, target, args, few), _apply(call, target, args, tiles, few)) for few in (False, True)
    }
    if _suits_one_launch(call, tiles, target):
        launches[True] = (_verify(call, args, tiles),)
    for launch in launches[bool(plain.batch.num_seqs * heads.num_v_heads <= target.cores)]:
        pipeline.add(launch, writes=map(pointer, (call.conv_states, call.keys, call.log_decays)))
    pipeline.variants += [*launches[False], *launches[True]]
    return pipeline


def _settled(args: dict[str, Any]) -> Early:
    return Early(weights=tuple(args.get(name) for name in ("conv", "norm", "pool", "ring", "batch", "accepted")))


def _suits_one_launch(call: UpdateCall, tiles: RingTiles, target: Target) -> bool:
    """Its bits are those of two launches only if each thread has one lane. Unless it starts early, it is slower."""
    heads = call.weights._heads
    is_square = block_of(heads.head_k_dim) == block_of(heads.head_v_dim) == tiles.warps * target.warp_size // 2
    return call.settled and is_square and _fits_registers(call) and heads.group <= target.largest_cluster


def _fits_registers(call: UpdateCall) -> bool:
    return block_of(call.weights._heads.head_k_dim) * block_of(call.weights._heads.head_v_dim) <= 128 * 128


def _verify(call: UpdateCall, args: dict[str, Any], tiles: RingTiles) -> Launch:
    heads = call.weights._heads
    options: Any = {"wait": Wait.BEFORE_TRIGGER, "early": _settled(args)}
    grid = (call.plain.batch.num_segments * heads.num_k_heads,)
    return Launch(delta_ring_verify, grid, args, tiles.warps, cluster=heads.group, **options)


def _prepare(call: UpdateCall, target: Target, args: dict[str, Any], few: bool) -> Launch:
    heads, prefetches = call.weights._heads, few and target.supports_pdl
    warps = min(max(block_of(heads.head_k_dim) // target.warp_size, 1), 8)
    grid, early = (call.plain.batch.num_segments * heads.num_k_heads,), Early(racing=_pointers(call.state_indices))
    args = {**args, "PREFETCH": prefetches}
    return Launch(delta_ring_prepare, grid, args, warps, wait=Wait.BEFORE_TRIGGER, early=early)


def _apply(call: UpdateCall, target: Target, args: dict[str, Any], tiles: RingTiles, few: bool) -> Launch:
    """Return the second launch. If the programs are `few`, each has a core's registers for its whole state."""
    heads = call.weights._heads
    ahead = few and _fits_registers(call)
    indices = call.state_indices, call.query_start_loc, call.token_indices, call.cursors
    # The first launch writes only rows of the ring that this one does not read before it waits.
    early = Early(
        inputs=_pointers(*indices, call.states, call.updates, call.out), racing=_pointers(call.keys, call.log_decays)
    )
    warps = max(tiles.warps, block_of(heads.head_v_dim) // 16) if ahead else tiles.warps
    grid, registers = (call.plain.batch.num_segments * heads.num_v_heads,), None if few else tiles.registers
    args = {**args, "AHEAD": ahead}
    return Launch(delta_ring_apply, grid, args, warps, wait=Wait.BEFORE_TRIGGER, early=early, registers=registers)


def plan_accept(call: AcceptCall, target: Target) -> Pipeline:
    weights, batch, pipeline = call.weights, call.batch, Pipeline(target, call.weights.device)
    channels = min(_ACCEPT_CHANNELS, block_of(weights._heads.conv_dim))
    blocks = 1 if call.query_start_loc is None else ceil_div(weights._heads.conv_dim, channels)
    args = {
        "conv": bind_conv(weights.conv_weight, None, call.conv_states, silu=True, pointer_to=own_pointer),
        "ring": _bind_ring(call, _tiles(call, target).chunk),
        "batch": bind_batch(batch),
        "accepted": _vector(call.num_accepted_tokens),
        "max_query_len": batch.max_query_len,
        "BLOCK_D": channels,
        "BLOCKS": blocks,
        "PDL": target.supports_pdl,
    }
    pipeline.add(Launch(delta_ring_accept, (batch.num_segments * blocks,), args, wait=Wait.BEFORE_TRIGGER))
    return pipeline


def plan_flush(call: FlushCall, target: Target) -> Pipeline:
    heads, batch, tiles = call.weights._heads, call.batch, _tiles(call, target)
    args = {
        "sizes": bind_sizes(heads),
        "pool": bind_pool(call.states),
        "ring": _bind_ring(call, tiles.chunk, call.write_positions),
        "batch": bind_batch(batch),
        "PDL": target.supports_pdl,
    }
    pipeline, grid = Pipeline(target, call.weights.device), (batch.num_seqs * heads.num_v_heads,)
    pipeline.add(Launch(delta_ring_flush, grid, args, tiles.warps, wait=Wait.BEFORE_TRIGGER))
    if call.cursors is not None:
        pipeline.add(Launch(delta_ring_reset, (batch.num_seqs,), args, warps=1, wait=Wait.BEFORE_TRIGGER))
    return pipeline


PLANNERS: dict[type, Callable[[Any, Target], Pipeline]] = {
    UpdateCall: plan_update,
    AcceptCall: plan_accept,
    FlushCall: plan_flush,
}


def _tiles(call: UpdateCall | AcceptCall | FlushCall, target: Target) -> RingTiles:
    return DeltaShape(call.weights._heads, call.updates.element_size()).ring_tiles(target)


def _bind_ring(
    call: UpdateCall | AcceptCall | FlushCall,
    chunk: int,
    positions: Tensor | None = None,
    flush: Tensor | None = None,
) -> Ring:
    rows, cursors = exact(call.updates.shape[2]), call.cursors
    decay_strides = pool_strides(call.log_decays, "head_stride", "v_stride")
    cursor_strides = pool_strides(cursors, "column_stride")
    return Ring(
        updates=bind_pool(call.updates),
        keys=bind_pool(call.keys),
        log_decays=Pool(ptr=own_pointer(call.log_decays), k_stride=Fixed(0), **decay_strides),
        cursors=Matrix(pointer(cursors), cursor_strides["line_stride"], cursor_strides["column_stride"]),
        positions=_vector(positions),
        flush=_vector(flush),
        ROWS=Fixed(rows),
        WINDOW=Fixed(call.window),
        BLOCK=Fixed(block_of(rows if cursors is None else call.window)),
        CHUNK=Fixed(min(chunk, block_of(call.weights._heads.head_k_dim))),
    )


def _vector(tensor: Tensor | None) -> Vector:
    return Vector(pointer(tensor), stride_of(tensor))


def _pointers(*values: object) -> tuple[Any, ...]:
    return tuple(pointer(value) for value in values if isinstance(value, TensorSpec))
