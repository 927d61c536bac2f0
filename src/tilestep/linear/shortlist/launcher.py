"""Turning a call of `shortlist_logits` into its three launches."""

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
from tilestep.linear.shortlist.kernel_shortlist import (
    TOKEN_STRIDE,
    shortlist_rescore,
    shortlist_round,
    shortlist_score,
)
from tilestep.linear.tiles import BLOCK_TOKENS, block_tokens, norm_warps

_RESCORED_ROWS = 2048


class _Matrix(NamedTuple):
    ptr: Pointer
    row_stride: Any
    column_stride: Any


@dataclass(frozen=True)
class ScoreTiles(Tiles):
    """A program scores `block_n` rows, and reads `block_k_bytes` of each in a step."""

    block_n: int = tile_field(16, 256)
    block_k_bytes: int = tile_field(32, 1024)
    warps: int = tile_field(1, 16)
    stages: int = tile_field(1, 12, power_of_two=False)


def score_key(hidden: int, block_m: int, target: Target) -> TunedKey:
    return TunedKey(target.name, "shortlist", f"hidden={hidden} tokens={block_m}")


def score_tiles(hidden: int, block_m: int, target: Target) -> ScoreTiles:
    """Choose tiles of which two programs fit a core."""
    return tuned_or(
        ScoreTiles(128, 128, 4, 3 if target.shared_bytes > 150_000 else 2), score_key(hidden, block_m, target)
    )


def plan(call: Any, target: Target) -> Pipeline:
    """Plan the call, and compile the other size classes too, so that no later batch compiles while serving."""
    (rows, hidden), tokens, pipeline = call.weight.shape, call.x.shape[0], Pipeline(target, call.x.device)
    args = {
        "x": _Matrix(pointer(call.x), stride_of(call.x), stride_of(call.x, 1)),
        "out": _Matrix(pointer(call.out), stride_of(call.out), Fixed(exact(stride_of(call.out, 1)))),
        "weight": _Matrix(own_pointer(call.weight), *(Fixed(stride_of(call.weight, axis)) for axis in (0, 1))),
        "codes_ptr": own_pointer(call.codes),
        "scales_ptr": own_pointer(call.scales),
        "rounded_ptr": pipeline.scratch(torch.int8, tokens * hidden),
        "tokens_ptr": pipeline.scratch(torch.float32, tokens * TOKEN_STRIDE.value),
        "num_tokens": tokens,
        "ROWS": rows,
        "HIDDEN": hidden,
        "BLOCK": next_pow2(hidden),
        "BLOCK_ROWS": min(_RESCORED_ROWS, max(next_pow2(rows), 16)),
        "ROUNDING": torch.finfo(call.x.dtype).eps,
        "PREFETCHING": 2 * target.cores * target.supports_pdl,
        "PTX": target.has_ptx,
        "PDL": target.supports_pdl,
    }

    def score(block_m: int) -> Launch:
        tiles = score_tiles(hidden, block_m, target)
        block_k = min(tiles.block_k_bytes, max(next_pow2(hidden // 2), 32))
        own = {**args, "BLOCK_M": block_m, "BLOCK_N": tiles.block_n, "BLOCK_K": block_k}
        grid = (ceil_div(tokens, block_m) * ceil_div(rows, tiles.block_n),)
        return Launch(shortlist_score, grid, own, tiles.warps, tiles.stages, Wait.BEFORE_TRIGGER)

    pipeline.variants += map(score, BLOCK_TOKENS)
    pipeline.add(Launch(shortlist_round, (tokens,), args, norm_warps(hidden), wait=Wait.AFTER_TRIGGER))
    pipeline.add(score(block_tokens(tokens)))
    grid = (tokens * ceil_div(rows, args["BLOCK_ROWS"]),)
    pipeline.add(Launch(shortlist_rescore, grid, args, wait=Wait.BEFORE_TRIGGER))
    return pipeline
