"""Turning a conv call into a launch of the GPU's kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tilestep._core.intmath import ceil_div
from tilestep._runtime.launch import Launch, Typed, Vector, Wait, is_aligned
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.recurrent.common.operands import VECTOR
from tilestep.recurrent.conv.arguments import ConvCall, Prefill, Update
from tilestep.recurrent.conv.bindings import bind, has_packed_weight, is_channel_last, token_axis
from tilestep.recurrent.conv.gpu.kernel_prefill import conv_prefill
from tilestep.recurrent.conv.gpu.kernel_update import conv_update
from tilestep.recurrent.conv.tiles import CHANNEL_FIRST, SIZES, ConvShape, ConvTiles, choose_tiles, shape_of


class _Batch(NamedTuple):
    """A `StateBatch`. What a kernel does not read is None, so that its launch need not pass it."""

    starts: Vector
    state_indices: Vector
    has_initial: Vector
    accepted: Vector | None
    num_tokens: Typed
    num_seqs: Typed
    search_step: Typed | None
    num_lines: int
    pad_slot_id: Typed | None
    null_block_id: Typed


def plan(call: ConvCall, target: Target) -> Pipeline:
    """Plan the call, and compile the layer's other variants, so that no later size or layout compiles while serving.

    A vectorised variant moves 16 bytes a thread, and needs aligned channel-last tensors. The others take any strides.
    """
    pipeline, dim = Pipeline(target, call.x.device), call.weight.shape[0]
    if not dim:
        return pipeline
    shape, can_vectorize = shape_of(call, target), dim % VECTOR == 0
    make: Callable[..., Launch] = _prefill_launch if isinstance(call, Prefill) else _update_launch
    channel_last = "prefill" if isinstance(call, Prefill) else "update"
    any_strides = (channel_last, "small", False)
    variants = [any_strides, *((channel_last, size, can_vectorize) for size in SIZES)]
    if isinstance(call, Prefill):
        variants += [(CHANNEL_FIRST, size, False) for size in SIZES]
    launches = {
        (kernel, size, vectorized): make(call, target, replace(shape, kernel=kernel, size=size), vectorized)
        for kernel, size, vectorized in variants
    }
    vectorized = can_vectorize and shape.kernel == channel_last and _is_vectorizable(call)
    pipeline.add(launches.get((shape.kernel, shape.size, vectorized), launches[any_strides]))
    pipeline.variants += launches.values()
    return pipeline


def _is_vectorizable(call: ConvCall) -> bool:
    tensors = (call.x, call.out, call.weight, call.bias, call.state)
    return all(map(is_aligned, tensors)) and is_channel_last(call, VECTOR)


def _batch(args: dict[str, Any]) -> _Batch:
    fields: dict[str, Any] = {"num_lines": args["num_lines"]}
    for name in ("starts", "state_indices", "has_initial", "accepted"):
        fields[name] = Vector.named(name, args)
    for name in ("num_tokens", "num_seqs", "search_step", "pad_slot_id", "null_block_id"):
        fields[name] = Typed(args[name], "i32")
    return _Batch(**fields)


def _args(call: ConvCall, tiles: ConvTiles, target: Target, vectorized: bool) -> dict[str, Any]:
    return {
        **bind(call, VECTOR if vectorized else None),
        "BLOCK_D": tiles.channels,
        "THREAD_CHANNELS": tiles.thread_channels(target) if vectorized and has_packed_weight(call) else 1,
        "PTX": target.has_ptx,
        "PDL": target.supports_pdl,
    }


def _prefill_launch(call: Prefill, target: Target, shape: ConvShape, vectorized: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    block_t = tiles.prefill_tokens(shape.width)
    args = {
        **_args(call, tiles, target, vectorized),
        "BLOCK_T": block_t,
        "CHANNEL_FIRST": shape.kernel == CHANNEL_FIRST,
        "BLOCKS_PER_PROGRAM": tiles.blocks,
    }
    args["batch"] = _batch(args)._replace(accepted=None)
    programs = call.batch.num_chunks(block_t) * ceil_div(shape.dim, tiles.channels * tiles.blocks)
    return Launch(conv_prefill, (programs,), args, tiles.warps, wait=Wait.BEFORE_TRIGGER)


def _update_launch(call: Update, target: Target, shape: ConvShape, vectorized: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    args = {**_args(call, tiles, target, vectorized), "BLOCK_T": 1 if token_axis(call) is None else tiles.tokens}
    args["batch"] = _batch(args)._replace(search_step=None, pad_slot_id=None)
    programs = call.batch.num_segments * ceil_div(shape.dim, tiles.channels)
    return Launch(conv_update, (programs,), args, tiles.warps, wait=Wait.BEFORE_TRIGGER)
