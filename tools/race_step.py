"""Race the tiles of `norm_moe_block`, `screened_logits`, `qk_norm_rope`, `decode_attention` and `fp8_inputs` on a GPU.

The block is timed between a delta-rule layer's projections, since their launches overlap its own. Variants
are checked first, on every core. `--save` writes each winner's tiles to a table for TILESTEP_TUNED.
"""

import argparse
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from race_few_tokens import DEVICE, Variant, check, chosen

from tilestep import add_rms_norm, moe_block, norm_linear
from tilestep._runtime.tuned import TunedTable
from tilestep.harness.cases import Arguments
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import grid
from tilestep.harness.families.block.normed_cases import NORM, NormedCase
from tilestep.harness.families.block.tables import normed_blocks
from tilestep.harness.families.delta.tables import QWEN
from tilestep.harness.families.linear.fp8_cases import Fp8InputsCase
from tilestep.harness.families.linear.tables import around_delta_rule, screened_heads
from tilestep.harness.measure.timing import time_calls

QWEN_QUERY_HEADS = 16
LAYERS = 16 if DEVICE.type == "cuda" else 2  # Their weights are many times the L2 cache.


def blocks() -> Iterator[Variant]:
    for case in normed_blocks()[:2]:
        for tiles in [{}, *grid(router_rows=(1, 2, 4) if case.tokens == 1 else (2, 4, 8), warps=(4, 8))]:
            yield Variant(case, "moe.normed.tiles", tiles)


def heads() -> Iterator[Variant]:
    scoring = [
        *grid(block_n=(64, 128), block_k=(128, 256), stages=(3, 4)),
        *grid(block_k=(512,), block_n=(64,), stages=(3,)),
    ]
    rescoring = grid(runs=(64, 256), chunk=(512,), rescore_warps=(4, 8))
    for case in screened_heads()[:5]:
        for tiles in [{}, *(scoring + rescoring if case.top_k == 1 and case.tokens != 4 else ())]:
            yield Variant(case, "linear.screen.launcher", tiles)


def rotations() -> Iterator[Variant]:
    for case in FAMILIES["rope"].benchmarks(True, False):
        large = [*grid(block_m=(4, 8), heads=(1, 3, 9), warps=(4,)), *grid(block_m=(1, 2), heads=(3, 9), warps=(1,))]
        for tiles in [{}, *(large if case.tokens > 256 else grid(block_m=(4,), warps=(4,)))]:
            yield Variant(case, "kv.rope.launcher", tiles)


def attentions() -> Iterator[Variant]:
    passes = [*grid(stages=(2,)), *grid(warps=(8,)), *grid(block_n=(32,), programs=(2,))]
    merges = [
        *grid(parts=(8, 64), columns=(32,), merge_warps=(1,)),
        *grid(parts=(4, 8), columns=(256,), merge_warps=(2,)),
    ]
    for case in FAMILIES["attention"].benchmarks(True, False):
        for tiles in [{}, *(passes + merges if case.q_heads == QWEN_QUERY_HEADS else ())]:
            yield Variant(case, "kv.attention.launcher", tiles)


def inputs() -> Iterator[Variant]:
    for tokens in (8000, 128):
        bare = Fp8InputsCase(f"FP8 inputs, {tokens}", tokens, 4096, normed=False, added=False)
        normed = Fp8InputsCase(f"FP8 inputs with a norm, {tokens}", tokens, 2048, keeps_floats=True)
        for tiles in grid(values=(8, 16, 32), block=(1024, 4096)):
            yield Variant(bare, "linear.fp8_inputs", tiles)
        yield from (Variant(normed, "linear.fp8_inputs", tiles) for tiles in grid(values=(8, 16, 32)))


def layers_around(case: NormedCase, blocks: list[Arguments]) -> Callable[[bool], list[Callable[[], Any]]]:
    """Return a function that gives each layer's calls, with the norm and the block as one call or `apart`."""
    cases = around_delta_rule(case.hidden, QWEN, case.format, case.tokens)
    first = [each.timed_arguments(DEVICE) for each in cases]
    layers = [(block, *deepcopy(first)) for block in blocks[:LAYERS]]

    def run(apart: bool, block: Arguments, into: Arguments, out_of: Arguments) -> None:
        norm_linear(**out_of)
        if apart:
            normed, total = add_rms_norm(**{name: block[name] for name in NORM}, static_weights=True)
            out = moe_block(normed, **{name: block[name] for name in block if name not in NORM})
        else:
            out, total = case.run(block)
        norm_linear(**into | {"x": out, "residual": total})

    return lambda apart: [partial(run, apart, *layer) for layer in layers]


def race(variants: list[Variant], table: dict[Any, dict[str, int]]) -> None:
    """Time one case's variants. The first case of a size class decides its tiles."""
    case = variants[0].case
    comparison, times = FAMILIES[case.family].compare(case, case.timed_arguments(DEVICE)), []
    if isinstance(case, NormedCase):
        calls_of = layers_around(case, comparison.rotation)
        ours, peers = calls_of(False), {"apart": calls_of(True)}
    else:
        ours = [partial(case.run, given) for given in comparison.rotation]
        peers = {
            each.name: list(map(each.bind, comparison.rotation)) for each in comparison.baselines if each.graphable
        }
        peers["limit"] = comparison.rooflines[0]
    for variant in variants:
        with chosen(variant):
            times.append((time_calls(ours, DEVICE), str(variant), variant))
    print(f"{case.label}:", *(f"{name} {time_calls(calls, DEVICE):.1f}" for name, calls in peers.items()))
    for time, name, _ in (times := sorted(times, key=lambda entry: entry[:2])):
        print(f"  {time:8.2f}  {name}", flush=True)
    for key, tiles in tiles_of(times[0][2], ours[0]).items():
        table.setdefault(key, tiles)


def tiles_of(variant: Variant, call: Callable[[], Any]) -> dict[Any, dict[str, int]]:
    """The entry of the tuned table that would choose this variant. A planner asks for the class that it runs last."""
    asked = []

    def tuned_or(default: Any, key: object) -> Any:
        asked.append((key, tiles := replace(default, **variant.tiles)))
        return tiles

    with chosen(variant), mock.patch(f"tilestep.{variant.chooser}.tuned_or", tuned_or):
        call()
    return {key: asdict(tiles) for key, tiles in asked[-1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--processes", type=int, default=min(8, len(os.sched_getaffinity(0))))
    parser.add_argument("--save", type=Path, metavar="FILE")
    options, table = parser.parse_args(), {}
    listed = [
        each
        for each in chain(blocks(), rotations(), attentions(), inputs(), heads())
        if re.search(options.match, each.case.label)
    ]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        faults = list(pool.map(check, listed))
    for variant, fault in zip(listed, faults, strict=True):
        if fault:
            print(f"{variant.case.label}: {variant}: {fault}")
    right = (variant for variant, fault in zip(listed, faults, strict=True) if not fault)
    for _, variants in groupby(right, lambda variant: variant.case):
        race(list(variants), table)
        torch.cuda.empty_cache()
        if options.save:
            TunedTable(table).write(options.save)


if __name__ == "__main__":
    main()
