"""Turning a conv call into a launch of Ascend's kernels."""

from typing import Any

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._runtime.launch import Fixed, Launch
from tilestep._runtime.pipeline import Pipeline, grid_stride_launch
from tilestep._runtime.target import Target
from tilestep.recurrent.conv.arguments import ConvCall, Prefill
from tilestep.recurrent.conv.ascend.kernel_conv import ascend_conv_prefill, ascend_conv_update
from tilestep.recurrent.conv.bindings import bind, has_packed_weight, is_channel_last


def plan(call: ConvCall, target: Target) -> Pipeline:
    """Plan the call, and compile both layouts, so that no later slice compiles while serving."""
    pipeline = Pipeline(target, call.x.device)
    if call.weight.shape[0]:
        launches = {channel_last: launch_of(call, target, channel_last) for channel_last in (True, False)}
        pipeline.add(launches[is_channel_last(call)])
        pipeline.variants += launches.values()
    return pipeline


def launch_of(call: ConvCall, target: Target, channel_last: bool) -> Launch:
    (dim, width), state = call.weight.shape, call.state
    strided = bool(not channel_last or (state is not None and state.stride(1) != 1) or not has_packed_weight(call))
    block_t, block_d = _tile(isinstance(call, Prefill), dim, width, strided, target)
    args = {**_flat_args(call, channel_last), "BLOCK_D": block_d, "BLOCK_T": block_t}
    args.update(BLOCK_W=next_pow2(width), ROUNDS_HISTORY=False)
    # These strides are 0 for an axis of one element, and the compiler refuses a stride of 0.
    args.update({name: args[name] or 1 for name in ("COLUMN_STRIDE", "CHANNEL_STRIDE")})
    kernel = ascend_conv_prefill if isinstance(call, Prefill) else ascend_conv_update
    chunks = call.batch.num_chunks(block_t) if isinstance(call, Prefill) else call.batch.num_segments
    return grid_stride_launch(kernel, chunks * ceil_div(dim, block_d), args, target)


def _flat_args(call: ConvCall, channel_last: bool) -> dict[str, Any]:
    """Give each field of the operands a parameter of its own, since Triton for Ascend has no tuples."""
    args = bind(call, 1 if channel_last else None)
    for name in ("x", "out"):
        args |= {f"{name}_{field}": value for field, value in args.pop(name)._asdict().items()}
    for field, value in args.pop("conv")._asdict().items():
        args |= {field.upper(): value.value} if isinstance(value, Fixed) else {field: value}
    return args


def _tile(prefill: bool, dim: int, width: int, strided: bool, target: Target) -> tuple[int, int]:
    """A tile's tokens, and as many channels as fit on chip beside them, the taps and the history.

    An element costs its fp32 temporaries and its double-buffered transfers. Where channels are not adjacent, each
    transfer pads it to 32 bytes.
    """
    tokens = 1 if not prefill else 8 if strided else 32  # Tiles of 128 tokens are known to hang.
    channel_bytes = (tokens + 2 * next_pow2(width) + 4) * (160 if strided else 16)
    return tokens, min(floor_pow2(target.shared_bytes // channel_bytes), max(next_pow2(dim), 16))
