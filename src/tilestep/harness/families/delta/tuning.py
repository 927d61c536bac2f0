"""What `tune` tries."""

from dataclasses import replace

import torch

from tilestep._runtime.target import Target
from tilestep.harness.cases import Random
from tilestep.harness.families.base import Search, TuneSizes, grid
from tilestep.harness.families.delta.tables import prefill, ring, update
from tilestep.recurrent.gated_delta.tiles import SIZES, DeltaShape

_PROMPT_TOKENS = 1024
_THREADS = [*grid(warps=(2, 4, 8), registers=(128, 168, 255)), *grid(warps=(16,), registers=(64, 128))]
_RING_ROUNDS = [grid(warps=(4, 8), chunk=(16, 32, 64), stages=(1, 2, 3)), grid(registers=(96, 128, 168, 255))]


def searches(sizes: TuneSizes, target: Target) -> list[Search]:
    """List the searches. The update has one size class, since its warps decide the order of its sums."""
    decode = replace(update(sizes.heads, 32), width=sizes.width, dtype=sizes.dtype)
    shape = DeltaShape(decode.weights(Random(torch.device("cpu"), 0))._heads, sizes.dtype.itemsize)
    found = [Search(decode, shape.key("update", target), shape.update_tiles(target), [_THREADS])]
    verify = replace(ring(sizes.heads, 32, drafts=3), width=sizes.width, dtype=sizes.dtype)
    pool = DeltaShape(shape.heads, verify.state_dtype.itemsize)
    found.append(Search(verify, pool.key("ring", target), pool.ring_tiles(target), _RING_ROUNDS))
    scheduled = replace(ring(sizes.heads, 64), width=sizes.width, dtype=sizes.dtype)
    found.append(Search(scheduled, pool.key("ring-decode", target), pool.ring_decode_tiles(target), [_THREADS]))
    for size, count in zip(SIZES, (1, 4 * (shape.most_few_sequences(target) + 1)), strict=True):
        if size == "many" or shape.most_few_sequences(target):
            case = replace(
                prefill(sizes.heads, count, max(_PROMPT_TOKENS // count, 64)), width=sizes.width, dtype=sizes.dtype
            )
            rounds = [grid(groups=(1, 2), stages=(1, 2, 3))]
            found.append(Search(case, shape.key("scan", target, size), shape.scan_tiles(size, target), rounds))
    return found
