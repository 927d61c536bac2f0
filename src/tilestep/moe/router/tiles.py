"""The router's tiles are a pure function of the layer, the batch's size class and the target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or


@dataclass(frozen=True)
class RouterTiles(Tiles):
    """The fields' names are part of the tuned table's format."""

    # The matmul takes `block_m` tokens by `block_n` experts, `block_k` hidden values a step, in up to `splits` sums.
    block_m: int = tile_field(16, 256)
    block_n: int = tile_field(16, 256)
    block_k: int = tile_field(16, 512)
    splits: int = tile_field(1, 16)
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 8, power_of_two=False)
    # A program of the top-k takes this many tokens.
    select_rows: int = tile_field(1, 32)
    select_warps: int = tile_field(1, 16)


@dataclass(frozen=True)
class RouterShape:
    """The tiles depend on these sizes alone."""

    hidden: int
    experts: int
    bits: int  # Of the operands, which meet in fp32 if their dtypes differ.
    tokens: int  # The size class.

    @classmethod
    def of(cls, weight: Tensor, x_dtype: torch.dtype, tokens: int) -> "RouterShape":
        experts, hidden = weight.shape
        return cls(hidden, experts, 8 * x_dtype.itemsize if weight.dtype == x_dtype else 32, tokens)

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, "router", self)


def default_tiles(shape: RouterShape, target: Target) -> RouterTiles:
    """Return the largest tile that leaves each core a job. If the smallest does not, the sums are split."""
    for block_m, block_n in ((128, 128), (64, 64), (32, 32), (16, 16)):
        jobs = ceil_div(shape.tokens, block_m) * ceil_div(shape.experts, block_n)
        if jobs >= 0.75 * target.cores and block_m <= shape.tokens:
            break
    splits = min(floor_pow2(max(target.cores // jobs, 1)), 8)
    # One warp to a token keeps every reduction of the top-k out of shared memory.
    return RouterTiles(block_m, block_n, min(8192 // block_m, 256), splits, 8 if block_m > 64 else 4, 4, 1, 1)


def choose_tiles(shape: RouterShape, target: Target) -> RouterTiles:
    if target.ascend:
        tiles = RouterTiles(16 if shape.tokens <= 16 else 64, 64, 128, 1, 8, 1, 1, 4)
    else:
        tiles = tuned_or(default_tiles(shape, target), shape.key(target))
    block_n = min(tiles.block_n, max(next_pow2(shape.experts), 16))
    block_k = max(min(tiles.block_k * 16 // shape.bits, next_pow2(ceil_div(shape.hidden, tiles.splits))), 16)
    # An fp32 operand is held a second time, split in two parts.
    buffers = tiles.stages + (2 if shape.bits == 32 else 0)
    while buffers * (tiles.block_m + block_n) * block_k * shape.bits // 8 > target.shared_bytes and block_k > 16:
        block_k //= 2
    return replace(tiles, block_n=block_n, block_k=block_k)
