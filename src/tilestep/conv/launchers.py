"""Turning a conv call into a launch of the GPU's kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from tilestep._core.compiler import compile_launch
from tilestep._core.intmath import ceil_div
from tilestep._core.launch import Launch, is_aligned
from tilestep._core.programs import build_program
from tilestep._core.target import Target
from tilestep.conv.bindings import bind, chunks_of, is_channel_last, state_of, token_axis
from tilestep.conv.calls import Prefill, Update
from tilestep.conv.kernel_prefill import conv_prefill
from tilestep.conv.kernel_sequences import FAN
from tilestep.conv.kernel_update import conv_update
from tilestep.conv.tiles import CHANNEL_FIRST, SIZES, ConvShape, ConvTiles, choose_tiles, shape_of

_VECTOR = 8  # Elements in the widest access to a 16-bit tensor.


def plan(call: Prefill | Update, out: Tensor, target: Target) -> Callable[..., None]:
    """A program over `(*call, out)`.

    The layer's other variants are compiled with it, so that no later size, slice or layout compiles while serving.
    A "wide" variant moves 16 bytes a thread, and needs aligned channel-last tensors; the others take any strides.
    """
    shape = shape_of(call, out, target)
    if not shape.dim:
        return build_program(target, [])
    make: Callable[..., Launch] = _prefill_launch if isinstance(call, Prefill) else _update_launch
    rows, may_be_wide = "prefill" if isinstance(call, Prefill) else "update", shape.dim % _VECTOR == 0
    variants = [(rows, "small", False), *((rows, size, may_be_wide) for size in SIZES)]
    if isinstance(call, Prefill):
        variants += [(CHANNEL_FIRST, size, False) for size in SIZES]
    launches = {
        (kernel, size, wide): make(call, out, target, replace(shape, kernel=kernel, size=size), wide)
        for kernel, size, wide in variants
    }
    for launch in launches.values():
        compile_launch(launch, target)
    wide = may_be_wide and shape.kernel == rows and _is_wide(call, out)
    return build_program(target, [launches.get((shape.kernel, shape.size, wide), launches[variants[0]])])


def _is_wide(call: Prefill | Update, out: Tensor) -> bool:
    tensors = (call.x, out, call.weight, call.bias, state_of(call))
    return all(map(is_aligned, tensors)) and is_channel_last(call, out, _VECTOR)


def _args(call: Prefill | Update, out: Tensor, tiles: ConvTiles, target: Target, wide: bool) -> dict[str, Any]:
    return {
        **bind(call, out, _VECTOR if wide else None),
        "BLOCK_DIM": tiles.channels,
        "LANES": tiles.lanes(target) if wide and call.weight.is_contiguous() else 1,
        "PTX": target.has_ptx,
        "CHAINED": target.chains,
    }


def _prefill_launch(call: Prefill, out: Tensor, target: Target, shape: ConvShape, wide: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    chunk = tiles.chunk(shape.width)
    args = {
        **_args(call, out, tiles, target, wide),
        # As dense as covers every segment, so that the search's first load caches what its second needs.
        "search_step": ceil_div(call.sequences + 2, FAN.value),
        "CHUNK": chunk,
        "CHANNEL_FIRST": shape.kernel == CHANNEL_FIRST,
        "BLOCKS": tiles.blocks,
    }
    programs = chunks_of(call, chunk) * ceil_div(shape.dim, tiles.channels * tiles.blocks)
    return Launch(conv_prefill, (programs,), args, tiles.warps, chained=True)


def _update_launch(call: Update, out: Tensor, target: Target, shape: ConvShape, wide: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    args = {**_args(call, out, tiles, target, wide), "CHUNK": 1 if token_axis(call) is None else tiles.tokens}
    programs = chunks_of(call, tiles.tokens) * ceil_div(shape.dim, tiles.channels)
    return Launch(conv_update, (programs,), args, tiles.warps, chained=True)
