"""A slow, literal definition of slot mapping. It shares no code with the operators."""

from collections.abc import Sequence


def slots(
    table: Sequence[Sequence[int]],
    block_size: int,
    starts: Sequence[int],
    positions: Sequence[int],
    length: int,
    requests: Sequence[int] | None = None,
    kernel_block_size: int | None = None,
    cp: tuple[int, int, int] = (1, 0, 1),
    largest: int = 2**63 - 1,
) -> list[int]:
    """`length` slots for one group. `table` holds kernel blocks, and `cp` is (size, rank, interleave)."""
    size, rank, interleave = cp
    kernel_block = kernel_block_size or block_size
    result = [-1] * length
    for row, request in enumerate(range(len(starts) - 1) if requests is None else requests):
        if not 0 <= request < len(table):
            continue
        blocks = table[request]
        for token in range(max(starts[row], 0), min(starts[row + 1], len(positions))):
            position = positions[token]
            if size > 1 and position >= 0:
                virtual, offset = divmod(position, block_size * size)
                if offset // interleave % size != rank:
                    continue
                position = virtual * block_size + offset // (interleave * size) * interleave + offset % interleave
            column, offset = divmod(position, kernel_block)
            if 0 <= column < len(blocks) and 0 <= blocks[column] < 2**31:
                slot = blocks[column] * kernel_block + offset
                result[token] = slot if slot <= largest else -1
    return result
