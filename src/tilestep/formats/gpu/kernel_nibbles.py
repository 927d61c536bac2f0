"""The matmul steps that the 4-bit formats share. `formats/nibbles.py` has the order of their codes.

An `expert` is (the words' addresses, the group tensors' addresses, the format's own). Each address is a pair: a vector
with an entry for each row, and a column stride. A group tensor has a scale or a zero point for each group of inputs.
"""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep._device.math import bits_to_bf16
from tilestep.formats.gpu import kernel_float
from tilestep.formats.gpu.kernel_float import load_columns, load_piece

_LONG_STEP = tl.constexpr(256)


@triton.jit
def locate_rows(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    ptr, row_stride, column_stride = locate_part(weights.parts[PART], weights.table_ptr, expert_id)
    return ptr + rows * row_stride, column_stride


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    groups: tl.tuple = ()
    for part in tl.static_range(1, len(weights.parts)):
        groups += (locate_rows(weights, expert_id, rows, part),)
    return locate_rows(weights, expert_id, rows, 0), groups


@triton.jit
def _find_rows(expert: tl.tuple, rows: tl.tensor) -> tl.tuple:
    return expert[0][0], expert[0][1], expert[1]


@triton.jit
def _load_groups(
    groups: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Each group tensor's entries for the inputs from k, [BLOCK_N, groups]. Past K they are zeros."""
    size: tl.constexpr = FORMAT.format.group_size if FORMAT.format.group_size > 0 else K + BLOCK_K
    columns = k // size + tl.arange(0, BLOCK_K // size if size < BLOCK_K else 1)[None, :]
    tiles: tl.tuple = ()
    for part in tl.static_range(len(groups)):
        tiles += (tl.load(groups[part][0][:, None] + columns * groups[part][1], columns < (K + size - 1) // size, 0.0),)
    return tiles


@triton.jit
def _start(row_starts: tl.tuple, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    """Return the first cursor, which holds a long step's scales a step ahead. They are too narrow to be pipelined.

    A short step's would be passed through shared memory, as would a single column of them.
    """
    ptrs, column_stride, groups = row_starts
    ptrs = ptrs[:, None] + tl.arange(0, BLOCK_K // 8)[None, :] * column_stride
    ahead: tl.constexpr = BLOCK_K >= _LONG_STEP and FORMAT.format.group_size > 0 and FORMAT.format.group_size < BLOCK_K
    return ptrs, column_stride, groups, _load_groups(groups, 0, K, BLOCK_K, FORMAT) if ahead else ()


@triton.jit
def _load(
    cursor: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """The words, [BLOCK_N, BLOCK_K / 8], and each group tensor's entries for them, [BLOCK_N, groups, 1]."""
    words: tl.constexpr = (K + 31) // 32 * 4
    tiles: tl.tuple = (load_columns(cursor[0], words - k // 8, words * 8 % BLOCK_K != 0, EVICTION_POLICY),)
    groups = cursor[3] if len(cursor[3]) > 0 else _load_groups(cursor[2], k, K, BLOCK_K, FORMAT)
    for part in tl.static_range(len(groups)):
        tiles += (groups[part][:, :, None],)
    return tiles


@triton.jit
def _advance(cursor: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    ahead = _load_groups(cursor[2], k + BLOCK_K, K, BLOCK_K, FORMAT) if len(cursor[3]) > 0 else ()
    return cursor[0] + BLOCK_K // 8 * cursor[1], cursor[1], cursor[2], ahead


@triton.jit
def _load_piece(row_starts: tl.tuple, k: tl.tensor, K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    tiles, groups = load_piece(row_starts, k, K, FORMAT), _load_groups(row_starts[2], k, K, 32, FORMAT)
    for part in tl.static_range(len(groups)):
        tiles += (groups[part][:, :, None],)
    return tiles


@triton.jit
def finished(acc: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The result of a dot whose weights were unpacked into registers, once Hopper has stopped reading those.

    Left to itself, Triton unpacks the next step's weights over them too early, and large tiles get wrong sums:
    https://github.com/triton-lang/triton/issues/9433. It does wait before any other use of a result, such as this move.
    """
    if FORMAT.wgmma:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def and_or(value: tl.tensor, MASK: tl.constexpr, other: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`value & MASK | other`. Left to itself, the compiler takes two instructions for it, or works on each half."""
    if PTX:
        operands = [value, tl.full([], MASK, tl.int32), tl.cast(other, tl.int32)]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        result = value & MASK | other
    return result


@triton.jit
def in_input_order(pairs: tl.tuple, GROUPS: tl.constexpr) -> tl.tensor:
    """The 16-bit halves of four tiles of words, as [BLOCK_N, GROUPS, inputs]. No value leaves its thread.

    In each run of 32 inputs, word t of `pairs[j]` holds the inputs 8 j + 2 t and 8 j + 2 t + 1.
    """
    rows: tl.constexpr = pairs[0].shape[0]
    words: tl.constexpr = pairs[0].shape[1]
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    halves = tl.reshape(tl.join(joined.to(tl.int16), (joined >> 16).to(tl.int16)), [rows, words // 4, 4, 4, 2])
    return tl.reshape(tl.permute(halves, (0, 1, 3, 2, 4)), [rows, GROUPS, words * 8 // GROUPS])


@triton.jit
def _multiply_pairs(left: tl.tensor, right: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The product of bf16 tiles. Left to itself, the compiler pairs values of different words, which is slow."""
    if PTX:
        code: tl.constexpr = "{ .reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zeros; }"
        product = tl.inline_asm_elementwise(code, "=r,r,r", [left, right], tl.bfloat16, True, 2)
    else:
        product = left * right
    return product


@triton.jit
def unpack_e2m1(words: tl.tensor, scale_bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The weights e2m1 x 2**-126 x scale, which are exact in bf16. The scales are bf16 bits.

    An e2m1 becomes 2**-126 of itself in a bf16 when its sign moves to bit 15 and the rest to bits 8-6. One integer
    product puts a copy of it in each of those places.
    """
    pairs: tl.tuple = ()
    for j in tl.static_range(4):
        nibbles = words >> j // 2 * 8 & 0x000F000F << j % 2 * 4
        pairs += (nibbles * (0x1040 >> j % 2 * 4) & -0x7E3F7E40,)  # The mask is 0x81C081C0.
    tile = _multiply_pairs(
        bits_to_bf16(in_input_order(pairs, scale_bits.shape[1])), bits_to_bf16(scale_bits), FORMAT.ptx
    )
    return tl.reshape(tile, [words.shape[0], words.shape[1] * 8])


@triton.jit
def dot_bf16(acc: tl.tensor, tiles: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    """Add the product with the weights that the format's `widen` gives."""
    tile, _ = FORMAT.widen(tiles, FORMAT)
    if tile.dtype == inputs.dtype:
        acc = tl.dot(tile, inputs, acc, input_precision="ieee")
    else:  # TF32 holds any bf16 or fp16 exactly.
        precision: tl.constexpr = "tf32" if inputs.dtype == tl.float16 else "ieee"
        acc = tl.dot(tile.to(tl.float32), inputs.to(tl.float32), acc, input_precision=precision)
    return finished(acc, FORMAT)


STEPS = replace(
    kernel_float.STEPS,
    locate=_locate,
    find_rows=_find_rows,
    start=_start,
    load=_load,
    advance=_advance,
    dot=dot_bf16,
    load_piece=_load_piece,
)
