"""Tiles for the conv kernels: a pure function of the layer, the size of the call and the target."""

from dataclasses import dataclass, replace

from tilestep._core.intmath import next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.recurrent.conv.arguments import ConvCall, Update

SIZES = ("small", "large")
CHANNEL_FIRST = "prefill-channel-first"


@dataclass(frozen=True)
class ConvTiles(Tiles):
    channels: int = tile_field(1, 4096)
    tokens: int = tile_field(1, 1024)
    warps: int = tile_field(1, 16)
    blocks: int = tile_field(1, 16)  # How many blocks of channels one prefill program takes in turn.

    def prefill_tokens(self, width: int) -> int:
        """`tokens`, raised to cover the history, so that only a sequence's first program reads its state."""
        return max(self.tokens, next_pow2(width - 1))

    def thread_channels(self, target: Target) -> int:
        """The number of adjacent channels that one thread holds."""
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
    """Return the most tokens (sequences, in an update) at which a call is bound by latency and not by memory."""
    return target.cores * (2048 if kernel == "update" else 24576) // dim


def shape_of(call: ConvCall, target: Target) -> ConvShape:
    (dim, width), num_seqs = call.weight.shape, call.batch.num_seqs
    if isinstance(call, Update):
        kernel, small = "update", num_seqs <= most_small_rows("update", dim, target)
    elif call.x.stride(1) == 1 and call.out.stride(1) == 1:
        kernel, small = CHANNEL_FIRST, call.x.shape[1] < 32 * num_seqs
    else:
        # A sequence's state costs about as much as four tokens.
        kernel, small = "prefill", call.x.shape[1] + 4 * num_seqs <= most_small_rows("prefill", dim, target)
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
