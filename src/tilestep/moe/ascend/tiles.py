"""Only Ascend's kernels have these tiles. They follow from the size of its on-chip memory."""

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._runtime.target import Target


def routing_tile(experts: int, target: Target) -> tuple[int, int]:
    """Return the tokens and experts that are compared at once. A pair takes up to 24 bytes on chip."""
    tokens = 32
    return tokens, min(floor_pow2(target.shared_bytes // (24 * tokens)), max(next_pow2(experts), 32))


def matmul_tile(block_m: int, n: int, k: int, bits: int, strided: bool, target: Target) -> tuple[int, int]:
    """Return BLOCK_N and BLOCK_K. The epilogue takes up to 24 bytes on chip for each result."""
    if strided:  # Weights with no adjacent elements pass through the vector core, at 32 bytes each.
        return 32, 32
    block_n = min(floor_pow2(target.shared_bytes // (24 * block_m)), 256, max(next_pow2(n), 32))
    return block_n, min(2048 // bits, max(next_pow2(k), 32))
