"""Tiles for the delta rule's kernels: a pure function of the layer, the number of sequences and the target.

A sequence's bits must not depend on its batch. So only the scan has two size classes, and they differ only in how
the rows of a state are shared among programs.
"""

from dataclasses import dataclass

from tilestep._core.intmath import next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.recurrent.gated_delta.heads import Heads

SIZES = ("few", "many")
MMA_ROWS = 64  # What one group of four warps multiplies at a time on Hopper.


@dataclass(frozen=True)
class UpdateTiles(Tiles):
    warps: int = tile_field(1, 16)
    registers: int = tile_field(32, 255, power_of_two=False)  # The most that a thread may have in a large batch.


@dataclass(frozen=True)
class ScanTiles(Tiles):
    groups: int = tile_field(1, 4)  # A program has this many groups of four warps, each with its own rows of a state.
    stages: int = tile_field(1, 4, power_of_two=False)


@dataclass(frozen=True)
class RingTiles(Tiles):
    warps: int = tile_field(1, 16)
    chunk: int = tile_field(16, 256)  # The columns of a state that a program rebuilds at a time.
    stages: int = tile_field(1, 4, power_of_two=False)
    registers: int = tile_field(32, 255, power_of_two=False)  # The most that a thread may have in a large batch.


def block_of(size: int) -> int:
    """The side of a tile that holds a head. `tl.dot` takes none under 16."""
    return max(next_pow2(size), 16)


@dataclass(frozen=True)
class DeltaShape:
    """The sizes that the delta rule's tiles depend on. `itemsize` is that of the projections."""

    heads: Heads
    itemsize: int

    @property
    def key_bytes(self) -> int:
        return block_of(self.heads.head_k_dim) * self.itemsize

    def key(self, kernel: str, target: Target, size: str | None = None) -> TunedKey:
        heads = self.heads
        shape = f"k_heads={heads.num_k_heads} v_heads={heads.num_v_heads} k={heads.head_k_dim} v={heads.head_v_dim}"
        shape += f" itemsize={self.itemsize}" + (f" size={size}" if size else "")
        return TunedKey(target.name, f"delta-{kernel}", shape)

    def chunk(self, target: Target) -> int:
        """The tokens that are solved together. Wide keys, and cards with little shared memory, take fewer."""
        room = 16384 if target.shared_bytes > 2**16 else 8192
        return max(min(room // self.key_bytes, 128 // self.itemsize), 16)

    @property
    def group_rows(self) -> int:
        """The rows of a state that a group of four warps keeps in its registers."""
        return min(block_of(self.heads.head_v_dim), MMA_ROWS, 16384 // self.key_bytes)

    def most_few_sequences(self, target: Target) -> int:
        """Return the most sequences for which each of the smallest slices of their states gets a core of its own."""
        return target.cores * self.group_rows // self.heads.value_dim

    def cluster(self, target: Target) -> int:
        """The programs among which an update shares a key head's value heads."""
        return max(size for size in range(1, target.largest_cluster + 1) if self.heads.group % size == 0)

    def update_tiles(self, target: Target) -> UpdateTiles:
        """Choose warps so that a thread holds 64 numbers of a state. At 8 warps, 128 registers fit two programs."""
        return tuned_or(UpdateTiles(self._warps_for_a_state(target), 128), self.key("update", target))

    def _warps_for_a_state(self, target: Target) -> int:
        elements = block_of(self.heads.head_k_dim) * block_of(self.heads.head_v_dim)
        return min(max(elements // (64 * target.warp_size), 1), 16)

    def ring_decode_tiles(self, target: Target) -> UpdateTiles:
        """Choose as for the update. Here `itemsize` is that of the ring."""
        return tuned_or(UpdateTiles(self._warps_for_a_state(target), 128), self.key("ring-decode", target))

    def ring_tiles(self, target: Target) -> RingTiles:
        """Choose warps so that a thread holds 32 numbers of a chunk. Here `itemsize` is that of the ring."""
        warps = min(max(2 * block_of(self.heads.head_v_dim) // target.warp_size, 1), 16)
        default = RingTiles(warps, 64, 2, 128) if target.is_large else RingTiles(max(warps // 2, 1), 32, 2, 168)
        return tuned_or(default, self.key("ring", target))

    def scan_rows(self, size: str, target: Target) -> int:
        """The rows of a state that one program of the scan has."""
        return self.scan_tiles(size, target).groups * self.group_rows

    def scan_tiles(self, size: str, target: Target) -> ScanTiles:
        """Choose the scan's tiles. On Hopper many sequences share loads of q and k; Blackwell lacks the tensor memory.

        Triton starts a chunk's loads at the end of an earlier chunk, so it takes three stages to hide them.
        """
        can_share = self.group_rows == MMA_ROWS < self.heads.head_v_dim and target.arch == 90
        default = ScanTiles(2 if size == "many" and can_share else 1, 3 if target.shared_bytes > 150_000 else 1)
        return tuned_or(default, self.key("scan", target, size))
