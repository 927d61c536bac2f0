"""Tiles for the projections: a pure function of a call's largest weight, its size class and the target."""

from dataclasses import dataclass

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.formats.base import WeightFormat

BLOCK_TOKENS = (16, 32, 64)  # A batch takes the first that holds it, or several of the last.
FEW_TOKENS = (4, 8, 16)
STRIP_TOKENS = (2, 4, 8)
LONG_ROW = 4096  # Longer rows than this are those of large dense models. They have tiles of their own.
_FEW_OUTPUTS, _MANY_OUTPUTS = 2048, 8192  # Between these lie the shards of tensor parallelism.
_LARGE_4_BIT = 2**26  # In weights. On an H200, a larger matrix is slower if its start is brought into L2 early.
_KERNELS = {1: "linear-matvec", **dict.fromkeys(STRIP_TOKENS, "linear-strips")}
_MOST_PROGRAMS_PER_CORE = 3  # Splits add programs only up to this many.


@dataclass(frozen=True)
class MatvecTiles(Tiles):
    """The tiles for one token. A program holds `weight_bytes` of whole rows, within one block of scales."""

    weight_bytes: int = tile_field(1024, 2**17)
    warps: int = tile_field(1, 16)


@dataclass(frozen=True)
class StripTiles(Tiles):
    """The tiles for a few tokens. A program has `rows` whole rows, and each thread `stages` loads of each in flight."""

    rows: int = tile_field(0, 64)  # With 0, the tiles for a batch are used instead.
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 24, power_of_two=False)


@dataclass(frozen=True)
class MatmulTiles(Tiles):
    """The tiles for a batch. A program computes `block_n` outputs, and reads `block_k_bytes` of each row in a step."""

    block_n: int = tile_field(16, 256)
    block_k_bytes: int = tile_field(32, 1024)
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 12, power_of_two=False)
    splits: int = tile_field(1, 16)  # The most programs that share one sum. Several projections need clusters.
    # How much of the weights is brought into L2 while the kernels ahead are still running.
    prefetch_mib: int = tile_field(0, 64, power_of_two=False)
    # Whether the splits of a tile run as a cluster and add their sums themselves, where a GPU has such clusters.
    in_cluster: int = tile_field(0, 1, default=0)
    # Whether a matrix with wider weights than the largest one's takes fewer rows, so that its programs end no later.
    even_bytes: int = tile_field(0, 1, default=0)


@dataclass(frozen=True)
class LinearShape:
    """The sizes that a projection's tiles depend on. Tuned tables store these field names, and those of the tiles."""

    outputs: int
    inputs: int
    bits: int  # Of one weight.
    tokens: int  # 1, or one of STRIP_TOKENS or BLOCK_TOKENS.

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, _KERNELS.get(self.tokens, "linear"), self)

    def few_tokens_sizes(self, format: WeightFormat, target: Target) -> tuple[int, ...]:
        """The sizes of `linear_few_tokens`, for an FP8 matrix that fits a large GPU's registers."""
        width = next_pow2(self.inputs)
        fits = 256 <= width <= 4096 and self.outputs * width <= target.cores * 2**16
        if not (fits and format.has_matvec and self.bits == 8 and target.is_large):
            return ()
        return FEW_TOKENS if format.max_block_k else FEW_TOKENS[:-1]  # Tiles are faster where no step has a scale.

    def matvec_tiles(self, target: Target) -> MatvecTiles:
        """Choose tiles in which a thread has 16 inputs and up to 32 registers of weights, and each core has work."""
        warps, nbytes = min(max(next_pow2(self.inputs) // 512, 2), 16), self.outputs * self.inputs * self.bits // 8
        share = floor_pow2(max(2 * nbytes // (3 * target.cores), 1024))
        return tuned_or(MatvecTiles(min(4096 * warps, share), warps), self.key(target))

    def strip_tiles(self, target: Target) -> StripTiles:
        """Choose tiles whose programs are all on the cores at once, or else are small enough to come and go.

        Three programs of 4 warps share a core while a thread has at most 168 registers. That leaves room for 10 stages,
        or for 9 where four steps of 4-bit weights share their inputs.
        """
        per_core = ceil_div(self.outputs, 16 * target.cores)
        if per_core == 1 or (per_core == 2 and self.bits == 8):
            tiles = StripTiles(16, 16, 3)
        elif per_core == 2:
            tiles = StripTiles(16, 8, 4)
        elif 3 < per_core <= 6 and self.inputs <= 2048:
            tiles = StripTiles(32, 4, 2)
        else:
            tiles = StripTiles(16, 4, 9 if (self.bits, self.tokens) == (4, 2) else 10)
        warps = min(tiles.warps, next_pow2(ceil_div(self.inputs * self.bits, 512)))  # A warp's step is 512 bits.
        is_shard = _FEW_OUTPUTS < self.outputs < _MANY_OUTPUTS and self.inputs <= 6144
        gains = target.is_large and (self.bits == 4 or (self.bits == 8 and is_shard))
        return tuned_or(StripTiles(tiles.rows * gains, warps, tiles.stages), self.key(target))

    def matmul_tiles(self, target: Target) -> MatmulTiles:
        """Choose tiles of which two programs fit a core, or three with 4-bit weights.

        A matrix with few rows uses split-K, so that no core is idle.
        """
        is_shard = _FEW_OUTPUTS < self.outputs < _MANY_OUTPUTS
        if target.is_large and (self.inputs > LONG_ROW or self.bits == 4 or is_shard):
            return tuned_or(self._tiles_in_one_wave(target), self.key(target))
        # A 4-bit program waits for each product before it unpacks more, so others must fill that time.
        per_core = _MOST_PROGRAMS_PER_CORE if self.bits == 4 else 1
        splits = min(floor_pow2(max(64 * per_core * target.cores // self.outputs, 1)), 8)
        stages = 4 if self.tokens <= 32 and self.bits > 4 else 3
        if splits > 1 and self.bits == 8 and self.tokens == 32:  # A split of 1,024 inputs is then loaded all at once.
            stages = 5
        return tuned_or(MatmulTiles(64, 256, 4, stages, splits, 8), self.key(target))

    def _tiles_in_one_wave(self, target: Target) -> MatmulTiles:
        """Choose tiles whose programs all fit the cores at once, since a last, thin wave leaves the memory idle.

        On 132 cores, 5,120 rows are 80 tiles of 4 splits. 34,816 rows are 544 tiles, so five must share a core. Up to
        16 tokens, long steps matter more: they then take fewer stages or, with 4-bit weights, a second wave.
        """
        tiles, is_few = ceil_div(self.outputs, 64), self.tokens <= 16
        splits = min(floor_pow2(max(min(_MOST_PROGRAMS_PER_CORE * target.cores // tiles, self.inputs // 512), 1)), 4)
        if self.bits == 4 and is_few:
            prefetch_mib = 0 if self.outputs * self.inputs > _LARGE_4_BIT else 8
            return MatmulTiles(64, 128, 4, 3, max(splits, 2), prefetch_mib, in_cluster=1, even_bytes=1)
        budget = target.shared_bytes // ceil_div(tiles * splits, target.cores) - 2048
        if self.bits == 4:  # A byte meets four of each token's inputs.
            step_bytes, rows, fewest = 64, 64 + 4 * self.tokens, 3
        else:
            rows, fewest = 64 + self.tokens, 2 if is_few else 3
            step_bytes = 256 if fewest * rows * 256 <= budget else 128
        stages = min(max(budget // (rows * step_bytes), fewest), 4 if step_bytes > 64 else 6)
        return MatmulTiles(64, step_bytes, 4, stages, splits, 8, in_cluster=1, even_bytes=1)


def suits_matvec(inputs: int, has_strips: bool) -> bool:
    """A row is padded to a power of two, and must fit a program's registers. At 5,120, tiles take half the time."""
    return inputs <= 4096 or (6144 <= inputs <= 8192 and not has_strips)


def block_tokens(tokens: int, sizes: tuple[int, ...] = BLOCK_TOKENS) -> int:
    """The first of the sizes that holds so many tokens, or else the last."""
    return next((size for size in sizes if tokens <= size), sizes[-1])


def norm_warps(hidden: int) -> int:
    """Choose the norm's warps, so that a thread has 8 values, or more in a long row."""
    return min(max(next_pow2(hidden) // 256, 1), 16)
