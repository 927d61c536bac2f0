"""Tiles for the conv kernels: a pure function of the layer, the size of the call and the target."""

from dataclasses import dataclass

from tilestep._core.intmath import next_pow2
from tilestep._core.target import Target
from tilestep._core.tuned import Tiles, tile_field, tuned_or
from tilestep.conv.calls import Prefill, Update

SIZES = ("small", "large")
CHANNEL_FIRST = "prefill-channel-first"


@dataclass(frozen=True)
class ConvTiles(Tiles):
    channels: int = tile_field(1, 4096)
    tokens: int = tile_field(1, 256)
    warps: int = tile_field(1, 16)

    def chunk(self, width: int) -> int:
        """Tokens in a prefill program. Only a sequence's first program may need its history."""
        return max(self.tokens, next_pow2(width - 1))

    def lanes(self, target: Target) -> int:
        """Adjacent channels that one thread holds."""
        return min(max(self.channels // (self.warps * target.warp_size), 1), 8)


@dataclass(frozen=True)
class ConvShape:
    """What a conv kernel's tiles depend on."""

    kernel: str  # "prefill", CHANNEL_FIRST or "update".
    dim: int
    width: int
    itemsize: int
    size: str

    @property
    def key(self) -> str:
        return f"dim={self.dim} width={self.width} bytes={self.itemsize} size={self.size}"


def shape_of(call: Prefill | Update, target: Target) -> ConvShape:
    """A small call is bound by the latency of one program, and a large one by memory."""
    dim, width = call.weight.shape
    if isinstance(call, Update):
        kernel, small = "update", call.sequences * dim <= target.cores * 2048
    elif call.x.stride(1) <= call.x.stride(0):
        kernel, small = CHANNEL_FIRST, call.x.shape[1] < 32 * call.sequences
    else:
        kernel, small = "prefill", call.x.numel() <= target.cores * 8192
    return ConvShape(kernel, dim, width, call.x.element_size(), "small" if small else "large")


_DEFAULTS = {
    ("prefill", "small"): ConvTiles(256, 4, 2),
    ("prefill", "large"): ConvTiles(512, 16, 2),
    (CHANNEL_FIRST, "small"): ConvTiles(128, 8, 4),
    (CHANNEL_FIRST, "large"): ConvTiles(32, 64, 4),
    ("update", "small"): ConvTiles(256, 4, 4),
    ("update", "large"): ConvTiles(1024, 4, 4),
}


def choose_tiles(shape: ConvShape, target: Target) -> ConvTiles:
    tiles = _DEFAULTS[shape.kernel, shape.size]
    channels = tiles.channels
    if shape.itemsize == 4 or shape.width > 4:
        channels //= 2  # The same registers hold half as many.
    default = ConvTiles(min(channels, next_pow2(shape.dim)), tiles.tokens, tiles.warps)
    return tuned_or(default, target, f"conv-{shape.kernel}", shape.key)
