"""Turning a conv call into a kernel launch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep._core.launch import (
    Fixed,
    Launch,
    Multiple,
    Operands,
    build_program,
    compile_launch,
    is_aligned,
    stride_of,
)
from tilestep._core.target import Target
from tilestep.conv.calls import Prefill, Update, padding_id
from tilestep.conv.kernel_prefill import conv_prefill
from tilestep.conv.kernel_sequences import FAN
from tilestep.conv.kernel_update import conv_update
from tilestep.conv.tiles import CHANNEL_FIRST, SIZES, ConvShape, ConvTiles, choose_tiles, shape_of

_VECTOR = 8  # Elements in the widest access to a 16-bit tensor.
_ANY_LINE = 2**63 - 1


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


def _state(call: Prefill | Update) -> Tensor | None:
    return call.conv_states if isinstance(call, Prefill) else call.conv_state


def _is_wide(call: Prefill | Update, out: Tensor) -> bool:
    channel_axis = 0 if isinstance(call, Prefill) else 1
    return all(map(is_aligned, (call.x, out, call.weight, call.bias, _state(call)))) and all(
        tensor.stride(axis) == 1 if axis == channel_axis else stride_of(tensor, axis) % _VECTOR == 0
        for tensor in (call.x, out)
        for axis in range(tensor.dim())
    )


def _strides(call: Prefill | Update, out: Tensor, wide: bool, **axes: int | None) -> dict[str, Any]:
    """The stride arguments of x and out. An axis of None is one that these tensors lack."""
    args: dict[str, Any] = {}
    for name, tensor in (("x", call.x), ("out", out)):
        for role, axis in axes.items():
            stride = 0 if axis is None else stride_of(tensor, axis)
            hinted = Fixed(1) if role == "channel" else Multiple(stride, _VECTOR)
            args[f"{name}_{role}_stride"] = hinted if wide else stride
    return args


def _shared_args(
    call: Prefill | Update, operands: Operands, tiles: ConvTiles, target: Target, wide: bool
) -> dict[str, Any]:
    state = _state(call)
    state_name, lines_name = (
        ("conv_states", "cache_indices") if isinstance(call, Prefill) else ("conv_state", "conv_state_indices")
    )
    return {
        "x_ptr": operands.pointer("x", wide),
        "weight_ptr": operands.pointer("weight", wide),
        "bias_ptr": operands.pointer("bias", wide),
        "state_ptr": operands.pointer(state_name, wide),
        "starts_ptr": operands.pointer("query_start_loc"),
        "lines_ptr": operands.pointer(lines_name),
        "resumes_ptr": operands.pointer("has_initial_state"),
        "out_ptr": operands.pointer("result", wide),
        "sequences": call.sequences,
        "pool_lines": _ANY_LINE if state is None else state.shape[0],
        "null_id": padding_id(call.null_block_id),
        "starts_stride": stride_of(call.query_start_loc),
        "lines_stride": stride_of(getattr(call, lines_name)),
        "resumes_stride": stride_of(call.has_initial_state),
        # A state of one line keeps its stride, so that a larger batch finds the same kernel.
        "LINE_STRIDE": 0 if state is None else state.stride(0),
        "STATE_CHANNEL_STRIDE": stride_of(state, 1),
        "COLUMN_STRIDE": stride_of(state, 2),
        "WEIGHT_STRIDES": call.weight.stride(),
        "BIAS_STRIDE": stride_of(call.bias),
        "DIM": call.weight.shape[0],
        "WIDTH": call.weight.shape[1],
        "SILU": call.silu,
        "BLOCK_DIM": tiles.channels,
        "LANES": tiles.lanes(target) if wide and call.weight.is_contiguous() else 1,
        "PTX": target.has_ptx,
        "CHAINED": target.chains,
    }


def _prefill_launch(call: Prefill, out: Tensor, target: Target, shape: ConvShape, wide: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    tokens, chunk, segments = call.x.shape[1], tiles.chunk(shape.width), call.sequences + 2
    search_step = 1
    while search_step * FAN.value < segments:
        search_step *= FAN.value
    args = {
        **_shared_args(call, Operands.of(call, out), tiles, target, wide),
        **_strides(call, out, wide, channel=0, token=1),
        "tokens": tokens,
        "search_step": search_step,
        "pad_id": padding_id(call.pad_slot_id),
        "CHUNK": chunk,
        "CHANNEL_FIRST": shape.kernel == CHANNEL_FIRST,
        "BLOCKS": tiles.blocks,
    }
    programs = (tokens // chunk + segments) * ceil_div(shape.dim, tiles.channels * tiles.blocks)
    return Launch(conv_prefill, (programs,), args, tiles.warps, chained=True)


def _update_launch(call: Update, out: Tensor, target: Target, shape: ConvShape, wide: bool) -> Launch:
    tiles = choose_tiles(shape, target)
    operands = Operands.of(call, out)
    packed = call.query_start_loc is not None
    token_axis = 0 if packed else 2 if call.x.dim() == 3 else None
    args = {
        **_shared_args(call, operands, tiles, target, wide),
        **_strides(call, out, wide, row=0, channel=1, token=token_axis),
        "accepted_ptr": operands.pointer("num_accepted_tokens"),
        "accepted_stride": stride_of(call.num_accepted_tokens),
        "max_accepted": call.conv_state.shape[2] - shape.width + 2,
        "tokens": call.x.shape[0],
        "longest": Fixed(1) if token_axis is None else call.longest,
        "CHUNK": 1 if token_axis is None else tiles.tokens,
    }
    programs = (call.sequences + 2 * packed) * ceil_div(shape.dim, tiles.channels)
    return Launch(conv_update, (programs,), args, tiles.warps, chained=True)
