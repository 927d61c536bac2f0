"""Turning a call of `decode_attention` into its two launches. A `Fixed` field is compiled in."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import exact
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.launch import Early, Fixed, Launch, Pointer, Typed, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import rows_of
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.kv.attention.arguments import MAX_SEQUENCES, AttentionCall, scale_of
from tilestep.kv.attention.kernel_attention import attention_merge, attention_parts

_FEW_SEQUENCES = 8


class _Rows(NamedTuple):
    ptr: Pointer
    stride: Any


class _Batch(NamedTuple):
    starts_ptr: Pointer
    starts_stride: Any
    lengths_ptr: Pointer
    lengths_stride: Any
    num_sequences: Typed
    num_tokens: Typed
    max_query_len: Typed
    capacity: Typed  # The tokens that a row of the table has room for.
    SEQUENCES_BLOCK: Fixed


class _Cache(NamedTuple):
    ptr: Pointer
    table_ptr: Pointer
    table_row_stride: Any
    table_column_stride: Any
    last_block: int
    HEADS: Fixed
    SIZE: Fixed
    BLOCK_SIZE: Fixed
    BLOCK_STRIDE: Fixed
    HEAD_STRIDE: Fixed
    SLOT_STRIDE: Fixed
    BLOCK_N: Fixed
    TILES: Fixed  # Of a block.


class _Parts(NamedTuple):
    """For each part and key head, ROWS queries have a sum of SIZE_BLOCK values, a peak and a total."""

    sums_ptr: Pointer
    peaks_ptr: Pointer
    totals_ptr: Pointer
    PROGRAMS: Fixed  # Of each key head.
    GROUP: Fixed  # The query heads that share a key head.
    ROWS: Fixed
    SIZE_BLOCK: Fixed


@dataclass(frozen=True)
class AttentionTiles(Tiles):
    """A core has `programs`, which take `block_n` keys a step. The merge takes `parts` of `columns` values a step."""

    block_n: int = tile_field(16, 256)
    programs: int = tile_field(1, 8, power_of_two=False)
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 8, power_of_two=False)
    parts: int = tile_field(1, 256)
    columns: int = tile_field(16, 256)
    merge_warps: int = tile_field(1, 16)


@dataclass(frozen=True)
class AttentionShape:
    size: int
    bits: int
    queries: int  # The size class of one key head's queries in a sequence.
    sequences: int  # The size class.


def choose_tiles(shape: AttentionShape, target: Target) -> AttentionTiles:
    """A few sequences have many parts each, so their merge takes more at a time."""
    merge = (16, 256, 4) if shape.sequences <= _FEW_SEQUENCES else (4, 256, 2)
    tiles = tuned_or(AttentionTiles(64, 1, 4, 3, *merge), TunedKey.of(target.name, "attention", shape))
    row_bytes = shape.size * shape.bits // 8
    while (
        tiles.block_n > 16
        and tiles.programs
        * ((2 * tiles.stages * tiles.block_n + shape.queries) * row_bytes + 2 * tiles.block_n * shape.queries)
        > target.shared_bytes
    ):
        tiles = replace(tiles, stages=2) if tiles.stages > 2 else replace(tiles, block_n=tiles.block_n // 2)
    return replace(tiles, columns=min(tiles.columns, shape.size))


def plan(call: AttentionCall, target: Target) -> Pipeline:
    """Plan the call, and compile the other size class too, so that no later batch compiles while serving."""
    few, many = (_plan_class(call, target, most) for most in (_FEW_SEQUENCES, MAX_SEQUENCES))
    chosen = few if call.seq_lens.shape[0] <= _FEW_SEQUENCES else many
    chosen.variants += few.launches + many.launches
    return chosen


def _plan_class(call: AttentionCall, target: Target, most_sequences: int) -> Pipeline:
    pipeline, tokens, sequences = Pipeline(target, call.q.device), call.q.shape[0], call.seq_lens.shape[0]
    (_, heads, block_size, width), table = call.kv_cache.shape, call.block_table
    group, size_block = 2 * exact(call.q.shape[1]) // (heads * width), max(next_pow2(width // 2), 16)
    rows = max(next_pow2(group * call.max_query_len), 8 if target.has_wgmma else 16)
    tiles = choose_tiles(AttentionShape(size_block, 8 * call.q.element_size(), rows, most_sequences), target)
    programs = max(target.cores * tiles.programs // heads, 1)
    queries = (programs + sequences) * heads * rows
    sums, peaks, totals = (pipeline.scratch(torch.float32, queries * each) for each in (size_block, 1, 1))
    count, rows_of_q, most_new, capacity = (
        Typed(each, "i32") for each in (sequences, tokens, call.max_query_len, table.shape[1] * block_size)
    )
    batch = _Batch(
        pointer(call.query_start_loc), stride_of(call.query_start_loc), pointer(call.seq_lens),
        stride_of(call.seq_lens), count, rows_of_q, most_new, capacity, Fixed(most_sequences),
    )  # fmt: skip
    args = {
        "q": _Rows(*rows_of(call.q)),
        "out": _Rows(*rows_of(call.out)),
        "batch": batch,
        "cache": _cache(call.kv_cache, table, tiles.block_n),
        "parts": _Parts(sums, peaks, totals, *map(Fixed, (programs, group, rows, size_block))),
        "SCALE": scale_of(call) * math.log2(math.e),
        "PARTS": tiles.parts,
        "COLUMNS": tiles.columns,
        "PDL": target.supports_pdl,
    }
    pipeline.add(Launch(attention_parts, (programs * heads,), args, tiles.warps, tiles.stages, Wait.BEFORE_TRIGGER))
    grid, early = (tokens * (heads * group * size_block // tiles.columns),), Early(inputs=batch)
    pipeline.add(Launch(attention_merge, grid, args, tiles.merge_warps, wait=Wait.BEFORE_TRIGGER, early=early))
    return pipeline


def _cache(cache: Tensor, table: Tensor, block_n: int) -> _Cache:
    blocks, heads, block_size, width = cache.shape
    strides = (stride_of(cache, axis) for axis in range(3))
    constants = heads, width // 2, block_size, *strides, block_n, ceil_div(block_size, block_n)
    return _Cache(
        own_pointer(cache), pointer(table), stride_of(table), stride_of(table, 1), blocks - 1, *map(Fixed, constants)
    )
