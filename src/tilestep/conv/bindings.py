"""A conv call as kernel arguments, which the GPU's kernels and Ascend's name alike."""

from typing import Any

from torch import Tensor

from tilestep._core.launch import Fixed, Multiple, Operands, stride_of
from tilestep.conv.calls import Prefill, Update, padding_id

_ANY_LINE = 2**63 - 1


def state_of(call: Prefill | Update) -> Tensor | None:
    return call.conv_states if isinstance(call, Prefill) else call.conv_state


def is_channel_last(call: Prefill | Update, out: Tensor, multiple: int = 1) -> bool:
    """Whether x and out have adjacent channels, and other strides that are multiples of `multiple`."""
    channel_axis = 0 if isinstance(call, Prefill) else 1
    return all(
        tensor.stride(axis) == 1 if axis == channel_axis else stride_of(tensor, axis) % multiple == 0
        for tensor in (call.x, out)
        for axis in range(tensor.dim())
    )


def chunks_of(call: Prefill | Update, chunk: int) -> int:
    """The programs for each block of channels. The tokens before and after the sequences are two more segments."""
    if isinstance(call, Prefill):
        return call.x.shape[1] // chunk + call.sequences + 2
    return call.sequences + 2 * (call.query_start_loc is not None)


def token_axis(call: Update) -> int | None:
    """None where x has one token for each sequence."""
    return 0 if call.query_start_loc is not None else 2 if call.x.dim() == 3 else None


def bind(call: Prefill | Update, out: Tensor, multiple: int | None) -> dict[str, Any]:
    """With `multiple`, the kernel is compiled for `is_channel_last` tensors, and above 1 for aligned ones too."""
    operands, state, aligned = Operands.of(call, out), state_of(call), (multiple or 0) > 1
    state_name, lines_name = (
        ("conv_states", "cache_indices") if isinstance(call, Prefill) else ("conv_state", "conv_state_indices")
    )
    return {
        "x_ptr": operands.pointer("x", aligned),
        "weight_ptr": operands.pointer("weight", aligned),
        "bias_ptr": operands.pointer("bias", aligned),
        "state_ptr": operands.pointer(state_name, aligned),
        "starts_ptr": operands.pointer("query_start_loc"),
        "lines_ptr": operands.pointer(lines_name),
        "resumes_ptr": operands.pointer("has_initial_state"),
        "out_ptr": operands.pointer("result", aligned),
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
        "WEIGHT_STRIDE": call.weight.stride(0),
        "TAP_STRIDE": call.weight.stride(1),
        "BIAS_STRIDE": stride_of(call.bias),
        "DIM": call.weight.shape[0],
        "WIDTH": call.weight.shape[1],
        "SILU": call.silu,
        **(_prefill(call, out, multiple) if isinstance(call, Prefill) else _update(call, out, multiple)),
    }


def _prefill(call: Prefill, out: Tensor, multiple: int | None) -> dict[str, Any]:
    strides = _strides(call, out, multiple, channel=0, token=1)
    return {**strides, "tokens": call.x.shape[1], "pad_id": padding_id(call.pad_slot_id)}


def _update(call: Update, out: Tensor, multiple: int | None) -> dict[str, Any]:
    return {
        **_strides(call, out, multiple, row=0, channel=1, token=token_axis(call)),
        "accepted_ptr": Operands.of(call, out).pointer("num_accepted_tokens"),
        "accepted_stride": stride_of(call.num_accepted_tokens),
        "max_accepted": call.conv_state.shape[2] - call.weight.shape[1] + 2,
        "tokens": call.x.shape[0],
        "longest": Fixed(1) if token_axis(call) is None else call.longest,
    }


def _strides(call: Prefill | Update, out: Tensor, multiple: int | None, **axes: int | None) -> dict[str, Any]:
    """The stride arguments of x and out. An axis of None is one that these tensors lack."""
    args: dict[str, Any] = {}
    for name, tensor in (("x", call.x), ("out", out)):
        for role, axis in axes.items():
            stride = 0 if axis is None else stride_of(tensor, axis)
            hinted = Fixed(1) if role == "channel" else Multiple(stride, multiple or 1)
            args[f"{name}_{role}_stride"] = stride if multiple is None else hinted
    return args
