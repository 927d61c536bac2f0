"""Tiles for the conv kernels: a pure function of the layer, the size of the call and the target."""

from dataclasses import dataclass, replace

from torch import Tensor

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._core.target import Target
from tilestep._core.tuned import Tiles, TunedKey, tile_field, tuned_or
from tilestep.conv.calls import Prefill, Update

SIZES = ("small", "large")
CHANNEL_FIRST = "prefill-channel-first"


@dataclass(frozen=True)
class ConvTiles(Tiles):
    channels: int = tile_field(1, 4096)
    tokens: int = tile_field(1, 1024)
    warps: int = tile_field(1, 16)
    blocks: int = tile_field(1, 16)  # Of channels, that one prefill program takes in turn.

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

    def key(self, target: Target) -> TunedKey:
        shape = f"dim={self.dim} width={self.width} itemsize={self.itemsize} size={self.size}"
        return TunedKey(target.name, f"conv-{self.kernel}", shape)


def most_small_rows(kernel: str, dim: int, target: Target) -> int:
    """Up to this many tokens (sequences, for the update), a call is bound by latency rather than by memory."""
    return target.cores * (2048 if kernel == "update" else 24576) // dim


def shape_of(call: Prefill | Update, out: Tensor, target: Target) -> ConvShape:
    dim, width = call.weight.shape
    if isinstance(call, Update):
        kernel, small = "update", call.sequences <= most_small_rows("update", dim, target)
    elif call.x.stride(1) == out.stride(1) == 1:
        kernel, small = CHANNEL_FIRST, call.x.shape[1] < 32 * call.sequences
    else:
        # A sequence's state costs about as much as four tokens.
        kernel, small = "prefill", call.x.shape[1] + 4 * call.sequences <= most_small_rows("prefill", dim, target)
    return ConvShape(kernel, dim, width, call.x.element_size(), "small" if small else "large")


_DEFAULTS = {
    ("prefill", "small"): ConvTiles(512, 4, 4, 1),
    ("prefill", "large"): ConvTiles(512, 4, 4, 2),
    (CHANNEL_FIRST, "small"): ConvTiles(128, 4, 4, 1),
    (CHANNEL_FIRST, "large"): ConvTiles(8, 64, 1, 1),
    ("update", "small"): ConvTiles(512, 4, 4, 1),
    ("update", "large"): ConvTiles(512, 4, 4, 1),
}


def choose_tiles(shape: ConvShape, target: Target) -> ConvTiles:
    tiles = _DEFAULTS[shape.kernel, shape.size]
    if tiles.blocks > 1 and shape.dim % (tiles.channels * tiles.blocks) == 0:
        # On an H100, half-size programs save 0.2 us of 13 here, but cost 1 us at D = 5376.
        tiles = replace(tiles, channels=tiles.channels // 2, warps=tiles.warps // 2)
    # With wider elements or more taps, the same registers hold half as many channels.
    channels = min(tiles.channels // (2 if shape.itemsize == 4 or shape.width > 4 else 1), next_pow2(shape.dim))
    default = replace(tiles, channels=channels, blocks=tiles.blocks if shape.dim > channels else 1)
    return tuned_or(default, shape.key(target))


def ascend_tile(prefill: bool, dim: int, width: int, strided: bool, target: Target) -> tuple[int, int]:
    """Tokens, and as many channels as fit on chip beside them, the taps and the history.

    An element costs its fp32 temporaries and its double-buffered transfers. Where channels are not adjacent, each
    transfer pads it to 32 bytes.
    """
    tokens = 1 if not prefill else 8 if strided else 32  # Tiles of 128 tokens are known to hang.
    channel_bytes = (tokens + 2 * next_pow2(width) + 4) * (160 if strided else 16)
    return tokens, min(floor_pow2(target.shared_bytes // channel_bytes), max(next_pow2(dim), 16))
