"""A conv call as the operands that the GPU's kernels and Ascend's have in common."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tilestep._runtime.launch import Fixed, Multiple, Pointer, pointer, stride_of
from tilestep.recurrent.common.operands import bind_conv
from tilestep.recurrent.conv.arguments import ConvCall, Prefill, Update, max_accepted


class Activations(NamedTuple):
    """x or out. In an update, `row_stride` is that of the first axis, on which a sequence's start is counted."""

    ptr: Pointer
    channel_stride: Any
    token_stride: Any
    row_stride: Any = None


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
    """Return the operands. A `multiple` compiles the kernel for channel-last tensors, which above 1 are aligned."""
    pointer_to = partial(pointer, aligned=(multiple or 0) > 1)
    args = call.batch.kernel_args()
    args["conv"] = bind_conv(call.weight, call.bias, call.state, call.silu, pointer_to)
    if isinstance(call, Prefill):
        axes: dict[str, int | None] = {"channel": 0, "token": 1}
    else:
        axes = {"row": 0, "channel": 1, "token": token_axis(call)}
        args["max_accepted"] = max_accepted(call.conv_state, call.weight)
        args["num_tokens"] = call.x.shape[0]  # Only a packed batch reads it. With batch x length it could pass 32 bits.
        args["max_query_len"] = Fixed(1) if token_axis(call) is None else call.longest
    for name, tensor in (("x", call.x), ("out", call.out)):
        args[name] = Activations(pointer_to(tensor), **_strides(tensor, axes, multiple))
    return args


def _strides(tensor: Tensor, axes: dict[str, int | None], multiple: int | None) -> dict[str, Any]:
    """The strides of x or out. An axis of None is one that these tensors lack."""
    strides: dict[str, Any] = {}
    for role, axis in axes.items():
        stride = 0 if axis is None else stride_of(tensor, axis)
        hinted = Fixed(1) if role == "channel" else Multiple(stride, multiple or 1)
        strides[f"{role}_stride"] = stride if multiple is None else hinted
    return strides
