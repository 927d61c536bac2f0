"""A conv call as kernel arguments, which the GPU's kernels and Ascend's name alike."""

from typing import Any

from tilestep._core.sizes import exact
from tilestep._runtime.launch import Fixed, Multiple, pointer, stride_of
from tilestep.recurrent.conv.arguments import ConvCall, Prefill, Update, max_accepted


def is_channel_last(call: ConvCall, multiple: int = 1) -> bool:
    """Whether x and out have adjacent channels, and other strides that are multiples of `multiple`."""
    channel_axis = 0 if isinstance(call, Prefill) else 1
    return all(
        tensor.stride(axis) == 1 if axis == channel_axis else stride_of(tensor, axis) % multiple == 0
        for tensor in (call.x, call.out)
        for axis in range(tensor.dim())
    )


def has_packed_weight(call: ConvCall) -> bool:
    """Whether the weight is contiguous."""
    (dim, width), weight = call.weight.shape, call.weight
    return (dim == 1 or weight.stride(0) == width) and (width == 1 or weight.stride(1) == 1)


def token_axis(call: Update) -> int | None:
    """The axis of x along which a sequence's tokens lie, or None if each sequence has one token."""
    return 0 if call.query_start_loc is not None else 2 if call.x.dim() == 3 else None


def bind(call: ConvCall, multiple: int | None) -> dict[str, Any]:
    """Return the kernel's arguments. A `multiple` compiles it for channel-last tensors, which above 1 are aligned."""
    state, aligned = call.state, (multiple or 0) > 1
    return {
        **call.batch.kernel_args(),
        "x_ptr": pointer(call.x, aligned),
        "weight_ptr": pointer(call.weight, aligned),
        "bias_ptr": pointer(call.bias, aligned),
        "state_ptr": pointer(state, aligned),
        "out_ptr": pointer(call.out, aligned),
        # A state of one line keeps its stride, so that a larger batch finds the same kernel.
        "LINE_STRIDE": 0 if state is None else exact(state.stride(0)),
        "STATE_CHANNEL_STRIDE": exact(stride_of(state, 1)),
        "COLUMN_STRIDE": exact(stride_of(state, 2)),
        "WEIGHT_CHANNEL_STRIDE": call.weight.stride(0),
        "TAP_STRIDE": call.weight.stride(1),
        "BIAS_STRIDE": stride_of(call.bias),
        "DIM": call.weight.shape[0],
        "WIDTH": call.weight.shape[1],
        "SILU": call.silu,
        **(_strides(call, multiple, channel=0, token=1) if isinstance(call, Prefill) else _update(call, multiple)),
    }


def _update(call: Update, multiple: int | None) -> dict[str, Any]:
    return {
        **_strides(call, multiple, row=0, channel=1, token=token_axis(call)),
        "max_accepted": max_accepted(call.conv_state, call.weight),
        "num_tokens": call.x.shape[0],  # Only a packed batch reads it. With batch x length it could pass 32 bits.
        "max_query_len": Fixed(1) if token_axis(call) is None else call.longest,
    }


def _strides(call: ConvCall, multiple: int | None, **axes: int | None) -> dict[str, Any]:
    """The stride arguments of x and out. An axis of None is one that these tensors lack."""
    args: dict[str, Any] = {}
    for name, tensor in (("x", call.x), ("out", call.out)):
        for role, axis in axes.items():
            stride = 0 if axis is None else stride_of(tensor, axis)
            hinted = Fixed(1) if role == "channel" else Multiple(stride, multiple or 1)
            args[f"{name}_{role}_stride"] = stride if multiple is None else hinted
    return args
