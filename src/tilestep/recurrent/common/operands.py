"""A conv as one kernel argument, for its own kernels and for the delta rule's. A `Fixed` field is compiled in."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tilestep._core.sizes import exact
from tilestep._runtime.launch import Fixed, Pointer, stride_of

VECTOR = 8  # Elements in the widest access to a 16-bit tensor.


class Conv(NamedTuple):
    """The filter, and the pool of conv states. Only the conv's own prefill may have no pool."""

    weight_ptr: Pointer
    weight_stride: Fixed
    tap_stride: Fixed
    bias_ptr: Pointer | None
    bias_stride: Fixed
    dim: Fixed
    width: Fixed
    silu: Fixed
    pool_ptr: Pointer | None
    line_stride: Fixed
    channel_stride: Fixed
    column_stride: Fixed


def bind_conv(
    weight: Tensor, bias: Tensor | None, pool: Tensor | None, silu: bool, pointer_to: Callable[..., Pointer]
) -> Conv:
    """Describe a conv. `pointer_to` makes each tensor's Pointer, and so decides which of them count as aligned."""
    return Conv(
        weight_ptr=pointer_to(weight),
        weight_stride=Fixed(weight.stride(0)),
        tap_stride=Fixed(weight.stride(1)),
        bias_ptr=pointer_to(bias),
        bias_stride=Fixed(stride_of(bias)),
        dim=Fixed(weight.shape[0]),
        width=Fixed(weight.shape[1]),
        silu=Fixed(silu),
        pool_ptr=pointer_to(pool),
        **pool_strides(pool, "channel_stride", "column_stride"),
    )


def pool_strides(pool: Tensor | None, *inner: str) -> dict[str, Fixed]:
    """Name a pool's strides. A pool of one line keeps its line stride, so that a larger one finds the same kernel."""
    strides = {name: stride_of(pool, axis) for axis, name in enumerate(inner, 1)}
    strides["line_stride"] = 0 if pool is None else pool.stride(0)
    return {name: Fixed(exact(stride)) for name, stride in strides.items()}
