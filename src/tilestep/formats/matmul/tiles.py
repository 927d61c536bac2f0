"""Fitting the tiles that were asked for to one matrix."""

from dataclasses import dataclass
from typing import NamedTuple

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._runtime.target import Target


class WantedTiles(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int
    prefetch_steps: int = 0


class MatmulShape(NamedTuple):
    """A weight matrix of n rows and k columns, and what its tiles must allow for."""

    n: int
    k: int
    bits: int  # Of one weight.
    input_bits: int  # The shared memory that one input takes.
    max_block_k: int | None


@dataclass(frozen=True)
class MatmulTiles:
    """A matmul's tiles, fitted to its sizes and to the target's shared memory."""

    block_n: int
    block_k: int  # In elements.
    warps: int
    stages: int
    prefetch_steps: int
    unroll: int  # How many steps of `block_k` are loaded together.

    @classmethod
    def fit(cls, wanted: WantedTiles, shape: MatmulShape, target: Target) -> "MatmulTiles":
        (block_m, block_n, step_bytes, warps, stages, prefetch), (n, k, bits, input_bits, max_block_k) = wanted, shape
        row_bytes = ceil_div(k * bits, 8)
        block_n = min(block_n, max(next_pow2(n), 16))
        # A matrix instruction takes at least 32 bytes and 16 elements of each row.
        least = max(32, 2 * bits)
        if max_block_k is not None and input_bits >= 32:  # No matrix unit takes these, so a long step is long code.
            step_bytes = least
        elif max_block_k is not None:
            step_bytes = min(step_bytes, 2 * max_block_k * bits // 8)
        step_bytes = max(min(step_bytes, next_pow2(row_bytes)), least)
        while step_bytes > 128 and row_bytes % step_bytes:
            step_bytes //= 2
        stages = min(stages, ceil_div(row_bytes, step_bytes) + 1)
        rows = block_n + block_m * input_bits // bits
        scales = 0 if max_block_k is None else 8 * (block_n + block_m)  # The bytes that each step loads beside them.
        while stages * (rows * step_bytes + scales) > target.shared_bytes and (stages > 2 or step_bytes > least):
            stages, step_bytes = (stages - 1, step_bytes) if stages > 2 else (stages, step_bytes // 2)
        prefetch = min(prefetch, ceil_div(row_bytes, step_bytes), stages)
        block_k = step_bytes * 8 // bits
        unroll = ceil_div(block_k, max_block_k or block_k)
        prefetch = min(prefetch * unroll, ceil_div(k * unroll, block_k)) if target.supports_pdl else 0
        return cls(block_n, block_k // unroll, warps, stages, prefetch, unroll)
