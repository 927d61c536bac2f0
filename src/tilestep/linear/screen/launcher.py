"""Turning a call of `screened_logits` into its four launches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import exact
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.launch import Fixed, Launch, Pointer, Wait, own_pointer, pointer, stride_of
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.linear.screen.bounds import rounding_share
from tilestep.linear.screen.kernel_screen import (
    screen_floor,
    screen_quantize,
    screen_rescore,
    screen_round,
    screen_score,
)
from tilestep.linear.tiles import norm_warps

_BLOCK_TOKENS = (8, 16, 32)  # A batch takes the first that holds it, or several of the last.


class _Matrix(NamedTuple):
    ptr: Pointer
    row_stride: Any
    column_stride: Any


@dataclass(frozen=True)
class ScreenTiles(Tiles):
    """A program scores `block_n` rows, `block_k` columns a step. One that rescores has `runs` runs, `chunk` a step."""

    block_n: int = tile_field(16, 256)
    block_k: int = tile_field(32, 1024)
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 12, power_of_two=False)
    runs: int = tile_field(1, 512)
    chunk: int = tile_field(32, 4096)
    rescore_warps: int = tile_field(1, 16)


def choose_tiles(hidden: int, target: Target) -> ScreenTiles:
    """Choose tiles of which two programs fit a core. Every batch has the same, and so the same rows in doubt."""
    tiles = ScreenTiles(128, 128, 4, 3 if target.is_large else 2, 64, 512, 4)
    return tuned_or(tiles, TunedKey(target.name, "screen", f"hidden={hidden}"))


def _head(call: Any) -> dict[str, Any]:
    return {
        "weight": _Matrix(own_pointer(call.weight), *(Fixed(stride_of(call.weight, axis)) for axis in (0, 1))),
        "codes_ptr": own_pointer(call.codes),
        "scales_ptr": own_pointer(call.scales),
        "radii_ptr": own_pointer(call.radii),
        "HIDDEN": call.weight.shape[1],
        "BLOCK": next_pow2(call.weight.shape[1]),
    }


def plan_refresh(call: Any, target: Target) -> Pipeline:
    (rows, hidden), pipeline = call.weight.shape, Pipeline(target, call.weight.device)
    args, warps = {**_head(call), "SHARE": rounding_share(hidden)}, max(norm_warps(hidden) // 4, 1)
    pipeline.add(Launch(screen_quantize, (rows,), args, warps))
    return pipeline


def plan(call: Any, target: Target) -> Pipeline:
    """Plan the call, and compile the other size classes too, so that no later batch compiles while serving."""
    (rows, hidden), tokens, pipeline = call.weight.shape, call.x.shape[0], Pipeline(target, call.x.device)
    tiles, limits = choose_tiles(hidden, target), torch.finfo(call.x.dtype)
    blocks, runs = ceil_div(rows, tiles.block_n), min(tiles.runs, next_pow2(ceil_div(rows, 16)))
    args = {
        "x": _Matrix(pointer(call.x), stride_of(call.x), Fixed(exact(stride_of(call.x, 1)))),
        "out": _Matrix(pointer(call.out), stride_of(call.out), Fixed(exact(stride_of(call.out, 1)))),
        **_head(call),
        "rounded_ptr": pipeline.scratch(torch.int8, tokens * 2 * hidden),
        "steps_ptr": pipeline.scratch(torch.float32, tokens),
        "lengths_ptr": pipeline.scratch(torch.float32, tokens),
        "block_floors_ptr": pipeline.scratch(torch.float32, tokens * blocks),
        "floors_ptr": pipeline.scratch(torch.float32, tokens),
        "num_tokens": tokens,
        "top_k": call.top_k,
        "ROWS": rows,
        "BLOCK_N": tiles.block_n,
        "BLOCKS": blocks,
        "RUNS": runs,
        "CHUNK": min(next_pow2(hidden), tiles.chunk),
        "ROUNDING": limits.eps,
        "TINY": limits.smallest_normal,
        "PREFETCHING": 2 * target.cores * target.supports_pdl,
        "PDL": target.supports_pdl,
    }

    def score(block_m: int) -> Launch:
        grid = (ceil_div(tokens, block_m) * blocks,)
        # The sums are integers, so the few tokens' longer steps change no bit.
        block_k = min(tiles.block_k * (2 if block_m == _BLOCK_TOKENS[0] and target.is_large else 1), next_pow2(hidden))
        own = {**args, "BLOCK_M": block_m, "BLOCK_K": block_k}
        return Launch(screen_score, grid, own, tiles.warps, tiles.stages, Wait.BEFORE_TRIGGER)

    pipeline.variants += map(score, _BLOCK_TOKENS)
    pipeline.add(Launch(screen_round, (tokens,), args, norm_warps(hidden), wait=Wait.AFTER_TRIGGER))
    pipeline.add(score(next((size for size in _BLOCK_TOKENS[:-1] if tokens <= size), _BLOCK_TOKENS[-1])))
    pipeline.add(Launch(screen_floor, (tokens,), args, wait=Wait.BEFORE_TRIGGER))
    grid = (tokens * ceil_div(rows, 16 * runs),)
    pipeline.add(Launch(screen_rescore, grid, args, tiles.rescore_warps, wait=Wait.BEFORE_TRIGGER))
    return pipeline
