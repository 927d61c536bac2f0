"""Turning a conv call into a launch of Ascend's kernels."""

from collections.abc import Callable

from torch import Tensor

from tilestep._core.compiler import compile_launch
from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.launch import Launch, shared_out
from tilestep._core.programs import build_program
from tilestep._core.target import Target
from tilestep.conv.bindings import bind, chunks_of, is_channel_last, state_of
from tilestep.conv.calls import Prefill, Update
from tilestep.conv.kernel_ascend import ascend_conv_prefill, ascend_conv_update
from tilestep.conv.tiles import ascend_tile


def plan(call: Prefill | Update, out: Tensor, target: Target) -> Callable[..., None]:
    """A program over `(*call, out)`. Both layouts are compiled, so that no later slice compiles while serving."""
    if not len(call.weight):
        return build_program(target, [])
    launches = {channel_last: _launch(call, out, target, channel_last) for channel_last in (True, False)}
    for launch in launches.values():
        compile_launch(launch, target)
    return build_program(target, [launches[is_channel_last(call, out)]])


def _launch(call: Prefill | Update, out: Tensor, target: Target, channel_last: bool) -> Launch:
    (dim, width), state = call.weight.shape, state_of(call)
    strided = not channel_last or (state is not None and state.stride(1) != 1) or not call.weight.is_contiguous()
    chunk, channels = ascend_tile(isinstance(call, Prefill), dim, width, strided, target)
    args = {**bind(call, out, 1 if channel_last else None), "BLOCK_DIM": channels, "CHUNK": chunk}
    args["TAP_ROWS"] = next_pow2(width)
    # A stride of 0 is refused, and these axes have one element.
    args.update({name: args[name] or 1 for name in ("COLUMN_STRIDE", "STATE_CHANNEL_STRIDE")})
    kernel = ascend_conv_prefill if isinstance(call, Prefill) else ascend_conv_update
    return shared_out(kernel, chunks_of(call, chunk) * ceil_div(dim, channels), args, target)
