"""What the 4-bit formats share: the order in which their codes are packed.

A row is cut into runs of 32 inputs, and each run into four int32 words. From its low end, word 0 holds the inputs
0, 8, 16, 24, 1, 9, 17, 25, and word t those plus 2 t. One shift and one mask then leave two adjacent inputs in a word's
halves, and a word is just what one thread gives to a matrix instruction. Zeros fill the last run.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tilestep._core.intmath import round_up
from tilestep._runtime.target import Target
from tilestep.formats.base import Matrix, Part, WeightFormat
from tilestep.formats.inputs import in_groups
from tilestep.formats.matmul.moe_tiles import MoeShape, MoeTiles
from tilestep.formats.matmul.tiles import WantedTiles

RUN = 32
SYMMETRIC_ZERO = 8  # The int4 code that stands for 0 in a group with no zero point of its own.


class FourBit(WeightFormat):
    code_dtypes = (torch.int32,)
    weights_per_element = 8

    @property
    def max_block_k(self) -> int:
        return 256  # A step's weights are unpacked into registers.

    def bits(self, codes: Tensor) -> int:
        return 4

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        """A byte of weights meets four of inputs, and is unpacked to four. Only a step of 128 loads scales ahead."""
        tiles, narrow, wide = tiles.for_wgmma(), (64, 128, 4, 3), (128, 128, 8, 3)
        if tiles.block_m > 32:
            warps = 8 if tiles.block_m > 64 else 4
            return tiles.with_matmuls((tiles.up_block_n, 32, warps, 4), (128, 32, warps, 4))
        if tiles.prefetch_steps:
            if shape.is_large:
                return replace(tiles, prefetch_steps=0).with_matmuls(narrow, narrow)
            return tiles.with_matmuls((64, 128, 4, 4), (64, 128, 4, 4))
        if not shape.is_large:
            return tiles.with_matmuls(narrow, (128, 64, 4, 4))
        if shape.intermediate % 256:  # As in gpt-oss.
            return tiles.with_matmuls(narrow, narrow)
        return tiles.with_matmuls(wide if tiles.block_m == 32 else narrow, wide)

    def projection_tiles(self, tiles: WantedTiles) -> WantedTiles:
        """A byte of weights meets four of each token's inputs. Longer steps would crowd shared memory, or spill."""
        return tiles._replace(block_k_bytes=min(tiles.block_k_bytes, 128 if tiles.block_m <= 16 else 64))

    def _words(self, matrix: Matrix) -> Part:
        return Part(self.code_dtypes, [(matrix.n, round_up(matrix.k, RUN) // 8)])


def pack(nibbles: Tensor) -> Tensor:
    """Our words, from uint8 values of 0 to 15, [N, K]."""
    ordered = in_groups(nibbles, RUN).unflatten(2, (4, 4, 2)).permute(0, 1, 3, 4, 2).flatten(1)
    return join_nibbles(ordered).view(torch.int32)


def unpack(words: Tensor, k: int) -> Tensor:
    """The reverse of `pack`."""
    return split_nibbles(words).unflatten(1, (-1, 4, 2, 4)).permute(0, 1, 4, 2, 3).flatten(1)[:, :k]


def split_nibbles(packed: Tensor) -> Tensor:
    """Every nibble of the last axis as a uint8, lowest first."""
    octets = packed.new_empty(packed.shape).copy_(packed).view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """Bytes, with each even value of the last axis in the low half."""
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()
