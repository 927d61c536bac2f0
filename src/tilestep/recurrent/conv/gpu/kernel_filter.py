"""Loading the filter and applying it. Every conv kernel uses `apply_filter`, so all give the same bits."""

import triton
import triton.language as tl

from tilestep._device.math import silu


@triton.jit
def unzip(tile: tl.tensor) -> tl.tuple:
    """The columns of [rows, n], for n a power of two."""
    if tile.shape[1] == 1:
        columns = (tl.reshape(tile, [tile.shape[0]]),)
    else:
        even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 2, 2]))
        evens, odds = unzip(even), unzip(odd)
        columns = ()  # type: ignore[assignment]
        for i in tl.static_range(tile.shape[1] // 2):
            columns += (evens[i], odds[i])  # type: ignore[assignment]
    return columns


@triton.jit
def zip_columns(columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Interleave COUNT of `columns`, STEP apart, into one vector."""
    if COUNT == 1:
        vector = columns[FIRST]
    else:
        pairs = tl.join(
            zip_columns(columns, FIRST, 2 * STEP, COUNT // 2), zip_columns(columns, FIRST + STEP, 2 * STEP, COUNT // 2)
        )
        vector = tl.reshape(pairs, [2 * pairs.shape[0]])
    return vector


@triton.jit
def fetch_taps(conv: tl.tuple, first: tl.tensor, BLOCK_D: tl.constexpr, THREAD_CHANNELS: tl.constexpr) -> tl.tuple:
    """Start loading the taps of the channels from `first`. `sort_taps` turns the result into one vector a tap.

    With THREAD_CHANNELS > 1 the weight is contiguous. Each thread then reads the taps of its own channels in wide
    loads, and sorts them in registers. A load for each tap would go element by element, and through shared memory.
    """
    if THREAD_CHANNELS > 1:
        channels = first + tl.arange(0, BLOCK_D // THREAD_CHANNELS)[:, None] * THREAD_CHANNELS
        ptrs = conv.weight_ptr + channels.to(tl.int64) * conv.width + tl.arange(0, THREAD_CHANNELS)[None, :]
    else:
        channels = first + tl.arange(0, BLOCK_D)
        ptrs = conv.weight_ptr + channels.to(tl.int64) * conv.weight_stride
    step: tl.constexpr = THREAD_CHANNELS if THREAD_CHANNELS > 1 else conv.tap_stride
    parts: tl.tuple = ()
    for j in tl.static_range(conv.width):
        parts += (tl.load(ptrs + j * step, mask=channels < conv.dim),)
    return parts


@triton.jit
def sort_taps(parts: tl.tuple, WIDTH: tl.constexpr, THREAD_CHANNELS: tl.constexpr) -> tl.tuple:
    """WIDTH fp32 vectors, one for each tap."""
    flat: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        flat += unzip(parts[j].to(tl.float32)) if THREAD_CHANNELS > 1 else (parts[j].to(tl.float32),)
    taps: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        taps += (zip_columns(flat, j, WIDTH, THREAD_CHANNELS),)
    return taps


@triton.jit
def fetch_bias(conv: tl.tuple, channels: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if conv.bias_ptr is None:
        bias = tl.zeros(channels.shape, tl.float32)
    else:
        bias = tl.load(conv.bias_ptr + channels * conv.bias_stride, mask=mask)
    return bias


@triton.jit
def apply_filter(conv: tl.tuple, window: tl.tuple, taps: tl.tuple, bias: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """One output from an fp32 input for each tap, oldest first."""
    y = bias
    for j in tl.static_range(conv.width):
        y = tl.fma(window[j], taps[j], y)
    if conv.silu:
        y = silu(y, PTX)
    return y
