"""Turning a call of `qk_norm_rope` into its launch. A `Fixed` field is compiled in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import exact
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.launch import Fixed, Launch, Pointer, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import fast_stride
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.kv.rope.arguments import RopeCall
from tilestep.kv.rope.kernel_rope import rope_heads

_FEW_TOKENS = 64


class _Norm(NamedTuple):
    weight_ptr: Pointer
    STRIDE: Fixed
    SIZE: Fixed
    BLOCK: Fixed
    EPS: Fixed
    GEMMA: Fixed


class _Rope(NamedTuple):
    positions_ptr: Pointer
    axis_stride: Any
    token_stride: Any
    table_ptr: Pointer
    last_row: int
    ROW_STRIDE: Fixed
    COLUMN_STRIDE: Fixed
    PAIRS: Fixed
    PAIRS_BLOCK: Fixed
    HEIGHT_PAIRS: Fixed  # The pairs that follow the second row of positions.
    WIDTH_PAIRS: Fixed


class _Cache(NamedTuple):
    ptr: Pointer
    slots_ptr: Pointer
    slots_stride: Any
    num_slots: Any
    capacity: int
    BLOCK_SIZE: Fixed
    BLOCK_STRIDE: Fixed
    HEAD_STRIDE: Fixed
    SLOT_STRIDE: Fixed


@dataclass(frozen=True)
class RopeTiles(Tiles):
    """A program has `block_m` tokens, and `heads` of their heads in turn."""

    block_m: int = tile_field(1, 64)
    heads: int = tile_field(1, 64, power_of_two=False)
    warps: int = tile_field(1, 16)


def choose_tiles(size: int, is_few: bool, target: Target) -> RopeTiles:
    """A decode step's heads each have a warp of their own. A prefill's share their angles."""
    tiles = RopeTiles(1, 1, 1) if is_few else RopeTiles(1, 3, 1)
    return tuned_or(tiles, TunedKey(target.name, "rope", f"size={size} tokens={'few' if is_few else 'many'}"))


def plan(call: RopeCall, target: Target) -> Pipeline:
    """Plan the call, and compile the other size class too, so that no later batch compiles while serving."""
    pipeline, tokens, size = Pipeline(target, call.qkv.device), call.qkv.shape[0], call.q_weight.shape[0]
    width, kv_heads = exact(call.qkv.shape[1]), call.kv_cache.shape[1]
    all_heads = width // (2 * size)
    args = {
        "qkv_ptr": pointer(call.qkv, aligned=True),
        "q_ptr": pointer(call.q, aligned=True),
        "gate_ptr": pointer(call.gate, aligned=True),
        "q_norm": _norm(call, call.q_weight),
        "k_norm": _norm(call, call.k_weight),
        "rope": _rope(call),
        "cache": _cache(call),
        "num_tokens": tokens,
        "qkv_stride": fast_stride(stride_of(call.qkv), width, call.qkv.dtype),
        "Q_HEADS": all_heads - kv_heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "PDL": target.supports_pdl,
    }

    def launch(is_few: bool) -> Launch:
        tiles = choose_tiles(size, is_few, target)
        grid = (ceil_div(tokens, tiles.block_m) * ceil_div(all_heads, tiles.heads),)
        own = {**args, "BLOCK_M": tiles.block_m, "HEADS": tiles.heads}
        return Launch(rope_heads, grid, own, tiles.warps, wait=Wait.BEFORE_TRIGGER)

    pipeline.variants += map(launch, (True, False))
    pipeline.add(launch(bool(tokens <= _FEW_TOKENS)))
    return pipeline


def _norm(call: RopeCall, weight: Tensor) -> _Norm:
    constants = stride_of(weight), weight.shape[0], next_pow2(weight.shape[0]), float(call.eps), bool(call.gemma)
    return _Norm(own_pointer(weight), *map(Fixed, constants))


def _rope(call: RopeCall) -> _Rope:
    positions, table, pairs = call.positions, call.cos_sin, call.cos_sin.shape[1] // 2
    height, width = (call.height_pairs, call.width_pairs) if positions.dim() == 2 else (0, 0)
    return _Rope(
        positions_ptr=pointer(positions), axis_stride=stride_of(positions), token_stride=stride_of(positions, -1),
        table_ptr=own_pointer(table), last_row=table.shape[0] - 1, ROW_STRIDE=Fixed(stride_of(table)),
        COLUMN_STRIDE=Fixed(stride_of(table, 1)), PAIRS=Fixed(pairs), PAIRS_BLOCK=Fixed(next_pow2(pairs)),
        HEIGHT_PAIRS=Fixed(height), WIDTH_PAIRS=Fixed(width),
    )  # fmt: skip


def _cache(call: RopeCall) -> _Cache:
    cache, slots = call.kv_cache, call.slots
    return _Cache(
        ptr=own_pointer(cache), slots_ptr=pointer(slots), slots_stride=stride_of(slots), num_slots=slots.shape[0],
        capacity=cache.shape[0] * cache.shape[2], BLOCK_SIZE=Fixed(cache.shape[2]),
        BLOCK_STRIDE=Fixed(stride_of(cache)), HEAD_STRIDE=Fixed(stride_of(cache, 1)),
        SLOT_STRIDE=Fixed(stride_of(cache, 2)),
    )  # fmt: skip
