"""Steps on [tokens, channels] tiles, which Ascend moves where a GPU rolls rows through registers.

Every mask is an upper bound. Ascend's compiler drops most other forms, and may crash on a tile's lower bound.
"""

import triton
import triton.language as tl

from tilestep._device.math import narrow, silu


@triton.jit
def tile_at(
    ptr: tl.tensor,
    row_stride: tl.tensor,
    channel_stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Pointers to BLOCK_ROWS rows from `first`, and the mask of those before `end`."""
    rows, lanes = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    ptr += tl.cast(first, tl.int64) * row_stride
    ptrs = ptr + rows.to(tl.int64) * row_stride + lanes.to(tl.int64) * channel_stride
    return ptrs, (rows < end - first) & (lanes < channels)


@triton.jit
def load_vector(ptr: tl.tensor, stride: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, SIZE)
    return tl.load(ptr + lanes.to(tl.int64) * stride, mask=lanes < count, other=0.0).to(tl.float32)


@triton.jit
def store_vector(ptr: tl.tensor, stride: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    lanes = tl.arange(0, values.shape[0])
    tl.store(ptr + lanes.to(tl.int64) * stride, values, mask=lanes < count)


@triton.jit
def load_filter(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The taps as rows, and the bias. A contiguous weight comes in one transfer, and is sorted on chip."""
    weight_ptr += channel * WEIGHT_STRIDE
    packed: tl.constexpr = WEIGHT_STRIDE == WIDTH and TAP_STRIDE == 1
    if packed:
        flat = load_vector(weight_ptr, 1, tl.minimum(channels, BLOCK_D) * WIDTH, BLOCK_W * BLOCK_D)
    taps = tl.zeros([BLOCK_W, BLOCK_D], tl.float32)
    for j in range(WIDTH):
        if packed:
            tap = tl.gather(flat, tl.arange(0, BLOCK_D) * WIDTH + j, 0)
        else:
            tap = load_vector(weight_ptr + tl.cast(j, tl.int64) * TAP_STRIDE, WEIGHT_STRIDE, channels, BLOCK_D)
        taps = tl.where(tl.arange(0, BLOCK_W)[:, None] == j, tap[None, :], taps)
    bias = tl.zeros([BLOCK_D], tl.float32)
    if bias_ptr is not None:
        bias = load_vector(bias_ptr + channel * BIAS_STRIDE, BIAS_STRIDE, channels, BLOCK_D)
    return taps, bias


@triton.jit
def _row(tile: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == row, tile, 0.0), 0)


@triton.jit
def load_history(
    line_ptr: tl.tensor,
    has_initial: tl.tensor,
    channels: tl.tensor,
    COLUMN_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """The history as a tile on chip, so that its line may be overwritten. It is zeros unless `has_initial`."""
    history = tl.zeros([BLOCK_W, BLOCK_D], tl.float32)
    if line_ptr is not None and WIDTH > 1:
        columns = tl.where(has_initial, WIDTH - 1, 0)
        ptrs, mask = tile_at(line_ptr, COLUMN_STRIDE, CHANNEL_STRIDE, 0, columns, channels, BLOCK_W, BLOCK_D)
        history = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
        tl.debug_barrier()
    return history


@triton.jit
def _token(
    x_ptr: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    channels: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One token's input. A negative `token` counts back into the history."""
    row_ptr = x_ptr + tl.cast(tl.maximum(token, 0), tl.int64) * token_stride
    new = load_vector(row_ptr, channel_stride, tl.where(token >= 0, channels, 0), history.shape[1])
    return new + _row(history, tl.where(token >= 0, -1, token + WIDTH - 1))


@triton.jit
def keep_tokens(
    x_ptr: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    channels: tl.tensor,
    history: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    line_ptr: tl.tensor,
    COLUMN_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store the inputs from `first` to `end` at the start of the line."""
    for column in range(end - first):
        row = _token(x_ptr, token_stride, channel_stride, channels, history, first + column, WIDTH)
        row = narrow(row, line_ptr.dtype.element_ty)
        store_vector(line_ptr + tl.cast(column, tl.int64) * COLUMN_STRIDE, CHANNEL_STRIDE, channels, row)


@triton.jit
def convolve_tokens(
    x_ptr: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    channels: tl.tensor,
    history: tl.tensor,
    count: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out_ptr: tl.tensor,
    out_token_stride: tl.tensor,
    out_channel_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    pool_ptr: tl.tensor,
    ROUNDS_HISTORY: tl.constexpr,
) -> None:
    """Store the first `count` outputs, one at a time. They go from the last backwards, so `out` may be x.

    With ROUNDS_HISTORY, a token sees those before it as the pool would hold them.
    """
    for done in range(count):
        token = count - 1 - done
        y = bias
        for j in range(WIDTH):
            x = _token(x_ptr, token_stride, channel_stride, channels, history, token + j - WIDTH + 1, WIDTH)
            if ROUNDS_HISTORY:
                if j < WIDTH - 1:
                    x = narrow(x, pool_ptr.dtype.element_ty).to(tl.float32)
            y += _row(taps, j) * x
        tl.debug_barrier()
        row_ptr = out_ptr + tl.cast(token, tl.int64) * out_token_stride
        store_vector(row_ptr, out_channel_stride, channels, silu(y, False) if SILU else y)


@triton.jit
def convolve_tile(
    x_ptr: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """The outputs of BLOCK_T windows, of which the earliest starts at `first`. Each tap loads its own shifted tile."""
    y = tl.broadcast_to(bias[None, :], [BLOCK_T, bias.shape[0]])
    for j in range(WIDTH):
        ptrs, mask = tile_at(x_ptr, token_stride, channel_stride, first + j, length, channels, BLOCK_T, bias.shape[0])
        y += _row(taps, j)[None, :] * tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    return silu(y, False) if SILU else y
