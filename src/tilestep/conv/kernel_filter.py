"""Loading the filter and applying it. Every conv kernel uses `apply_filter`, so all give the same bits."""

import triton
import triton.language as tl


@triton.jit
def _unzip(tile: tl.tensor) -> tl.tuple:
    """The columns of [rows, n], for n a power of two."""
    if tile.shape[1] == 1:
        columns = (tl.reshape(tile, [tile.shape[0]]),)
    else:
        even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 2, 2]))
        evens, odds = _unzip(even), _unzip(odd)
        columns = ()  # type: ignore[assignment]
        for i in tl.static_range(tile.shape[1] // 2):
            columns += (evens[i], odds[i])  # type: ignore[assignment]
    return columns


@triton.jit
def _zip(columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Interleave COUNT of `columns`, STEP apart, into one vector."""
    if COUNT == 1:
        vector = columns[FIRST]
    else:
        pairs = tl.join(_zip(columns, FIRST, 2 * STEP, COUNT // 2), _zip(columns, FIRST + STEP, 2 * STEP, COUNT // 2))
        vector = tl.reshape(pairs, [2 * pairs.shape[0]])
    return vector


@triton.jit
def load_taps(
    weight_ptr: tl.tensor,
    first: tl.tensor,
    STRIDES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """WIDTH fp32 vectors, for the channels from `first`.

    With LANES > 1 the weight is contiguous. Each thread then reads the taps of its own LANES channels in wide loads
    and sorts them in registers, where a load per tap would be element by element and pass through shared memory.
    """
    taps: tl.tuple = ()
    if LANES > 1:
        leaders = first + tl.arange(0, BLOCK_DIM // LANES)[:, None] * LANES
        ptrs = weight_ptr + leaders.to(tl.int64) * WIDTH + tl.arange(0, LANES)[None, :]
        flat: tl.tuple = ()
        for j in tl.static_range(WIDTH):
            flat += _unzip(tl.load(ptrs + j * LANES, mask=leaders < DIM).to(tl.float32))
        for j in tl.static_range(WIDTH):
            taps += (_zip(flat, j, WIDTH, LANES),)
    else:
        channels = first + tl.arange(0, BLOCK_DIM)
        ptrs = weight_ptr + channels.to(tl.int64) * STRIDES[0]
        for j in tl.static_range(WIDTH):
            taps += (tl.load(ptrs + j * STRIDES[1], mask=channels < DIM).to(tl.float32),)
    return taps


@triton.jit
def load_bias(bias_ptr: tl.tensor, channels: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    if bias_ptr is None:
        bias = tl.zeros(channels.shape, tl.float32)
    else:
        bias = tl.load(bias_ptr + channels * STRIDE, mask=mask).to(tl.float32)
    return bias


@triton.jit
def _silu(y: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # Triton's exp and division guard against denormals, which makes the kernel compute-bound. Here a flushed
        # term is either added to 1 or stands for a result below 1e-36.
        gate = tl.inline_asm_elementwise(
            "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }",
            "=f,f",
            [y * -1.4426950408889634],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        gate = 1.0 / (1.0 + tl.exp(-y))
    return y * gate


@triton.jit
def apply_filter(
    window: tl.tuple, taps: tl.tuple, bias: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """One output from WIDTH fp32 inputs, oldest first."""
    y = bias
    for j in tl.static_range(WIDTH):
        y = tl.fma(window[j], taps[j], y)
    if SILU:
        y = _silu(y, PTX)
    return y
