"""Race tiles and kernels for the projections of Qwen3.5's 27B, its 35B and a shard of its 397B, on a GPU.

All variants first compile on every core. Each is then checked against the oracle and timed. A line has a case, its
limit, the built-in choice, and the fastest variants. `--save` writes the winners as a tuned table for each format, for
TILESTEP_TUNED. With no GPU the variants only compile for an H100, and a line has one's registers and shared memory.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from tilestep import Projection
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.compiler import compile_launch
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target, assume
from tilestep._runtime.tuned import TunedTable, use_table
from tilestep.formats import format_with_key
from tilestep.harness.cases import poisoned_allocations
from tilestep.harness.explain.cards import default_card
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import grid
from tilestep.harness.families.delta.tables import QWEN
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.tables import around_delta_rule, dense_27b
from tilestep.harness.measure.timing import time_calls
from tilestep.linear.tiles import STRIP_TOKENS, LinearShape, block_tokens, suits_matvec

DEVICE = torch.device("cuda:0")
SHOWN, LEAST_GAIN = 4, 1.01  # A variant must be so much faster than the built-in choice to be saved.


class Variant(NamedTuple):
    case: LinearCase
    tiles: dict[str, int]  # What differs from the built-in choice.

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.tiles.items()) or "as it is"


def format_of(case: LinearCase) -> str:
    return case.projections[0][1]


def is_matvec(case: LinearCase) -> bool:
    """Every case whose rows are long enough for this to matter has strips."""
    return case.tokens == 1 and format_with_key(format_of(case)).has_matvec and suits_matvec(case.hidden, True)


def entries(variant: Variant, target: Target) -> dict[TunedKey, dict[str, int]]:
    """The tuned table's entries that choose a variant. Tiles for a batch serve a few tokens only without strips."""
    case, tiles = variant

    def key(tokens: int) -> TunedKey:
        bits = 4 if format_with_key(format_of(case)).packed else 16 if format_of(case) == "float" else 8
        return LinearShape(case.projections[0][0], case.hidden, bits, tokens).key(target)

    if not tiles or is_matvec(case):
        return {key(1): tiles} if tiles else {}
    strips = [key(size) for size in STRIP_TOKENS if case.tokens <= size][:1]
    if "rows" in tiles:
        return dict.fromkeys(strips, tiles)
    return {**{each: {"rows": 0} for each in strips}, key(block_tokens(case.tokens)): tiles}


def cases() -> Iterator[LinearCase]:
    for format, tokens in product(("fp8_block", "int4", "nvfp4"), (1, 4, 8, 32)):
        yield from dense_27b(format, tokens)
        yield from (replace(case, label=f"35B {case.label}") for case in around_delta_rule(2048, QWEN, format, tokens))
    for tokens in (1, 4, 8, 32):
        shard = around_delta_rule(4096, (2, 8, 128, 128), "fp8_block", tokens)
        yield from (replace(case, label=f"397B shard {case.label}") for case in shard)


def candidates(case: LinearCase) -> list[dict[str, int]]:
    if is_matvec(case):
        return grid(weight_bytes=(16384, 32768, 65536), warps=(4, 8))
    short, long = (128, 256) if format_of(case) == "fp8_block" else (64, 128)
    found = [
        *grid(block_k_bytes=(long,), stages=(2, 3, 4, 6)),
        *grid(block_k_bytes=(short,), stages=(3, 4, 6)),
        *grid(block_n=(128,), block_k_bytes=(short, long), warps=(8,), stages=(3, 4)),
        *grid(prefetch_mib=(0, 16, 24)),
    ]
    if case.tokens <= STRIP_TOKENS[-1]:
        found += [*grid(rows=(16,), warps=(4, 8, 16), stages=(3, 10)), *grid(rows=(32,), warps=(4,), stages=(2,))]
    if len(case.projections) > 1:
        found += [{"even_bytes": 0}]
    if case.normed:
        return [*found, *grid(block_k_bytes=(long,), splits=(1, 2, 4), stages=(3,))]
    return [*found, *grid(splits=(2, 4), in_cluster=(0, 1), stages=(3, 6)), *grid(splits=(1, 8), stages=(4, 8))]


def resources(binary: Any) -> str:
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.findall(r"(?:REG|STACK):(\d+)", usage)
    return f"{binary.name} {registers} registers, {stack} B spilled, {binary.metadata.shared // 1024} KiB"


def compile_variant(target: Target, variant: Variant) -> tuple[bool, str]:
    """Fill Triton's disk cache, with no device. Return whether that worked, and the kernels' resources or the error."""
    case, planned = variant.case, []
    empty = partial(torch.empty, dtype=case.dtype, device="meta")
    x = empty(case.tokens, case.hidden * (1 + case.swiglu))
    weights = [Projection.quantize(empty(outputs, case.hidden), name) for outputs, name in case.projections]
    given = {"x": x, "projections": weights, "swiglu": case.swiglu, "static_weights": True, "backend": "triton"}
    if case.normed:
        given |= {"norm_weight": empty(case.hidden), "residual": torch.empty_like(x), "gemma": True, "eps": 0.25}
    use_table(TunedTable(entries(variant, target)))
    try:
        with assume(target), mock.patch.object(Pipeline, "build", lambda one: planned.append(one) or (lambda *_: None)):
            case.run(given)
        for launch in () if variant.tiles else planned[0].variants:
            compile_launch(launch, target)
        return True, "; ".join(resources(compile_launch(launch, target)) for launch in planned[0].launches)
    except Exception as error:  # Tiles may fail to compile in any way.
        return False, f"{type(error).__name__}: {str(error)[-200:]}"


def race(variants: list[Variant], target: Target, table: dict[TunedKey, dict[str, int]]) -> bool:
    """Print one case's line, and enter its winner in `table`. Return whether every variant that ran was right."""
    case = variants[0].case
    given, times, is_right = case.timed_arguments(DEVICE), {}, True
    expected, comparison = case.expected(given), FAMILIES["linear"].compare(case, given)
    for variant in variants:
        use_table(TunedTable({**table, **entries(variant, target)}))
        try:
            with poisoned_allocations():
                result = case.run(given)
            case.compare(given, result, expected)
        except Exception as error:  # Tiles may not fit the card. Any other failure is a fault.
            print(f"{case.label}: {variant}: {type(error).__name__}: {error}")
            is_right &= isinstance(error, triton.OutOfResources)
            continue
        times[str(variant)] = time_calls([partial(case.run, each) for each in comparison.rotation], DEVICE), variant
    ranked, built_in = sorted(times.values(), key=lambda pair: pair[0]), times.get("as it is", (torch.inf,))[0]
    if ranked and ranked[0][0] * LEAST_GAIN < built_in:
        table.update(entries(ranked[0][1], target))
    limit = min(time_calls(calls, DEVICE) for calls in comparison.rooflines)
    best = (f"{variant}: {time:.1f}" for time, variant in ranked[:SHOWN])
    print(case.label, f"limit {limit:.1f}", f"built in {built_in:.1f}", *best, sep="; ", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--built-in", action="store_true", help="only the built-in choice of each case")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write FORMAT.json there, for each format")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options, target = parser.parse_args(), default_card().target
    if not (chosen := [case for case in cases() if re.search(options.match, case.label)]):
        parser.error(f"no case matches {options.match!r}")
    listed = [Variant(case, tiles) for case in chosen for tiles in ({}, *candidates(case) * (not options.built_in))]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        compiled = list(pool.map(partial(compile_variant, replace(target, index=None)), listed))
    for variant, (works, text) in zip(listed, compiled, strict=True):
        if not (works and torch.cuda.is_available()):
            print(f"{variant.case.label}: {variant}: {text}")
    working = [variant for variant, (works, _) in zip(listed, compiled, strict=True) if works]
    tables: dict[str, dict[TunedKey, dict[str, int]]] = defaultdict(dict)
    is_right = True
    for case, group in groupby(working if torch.cuda.is_available() else (), lambda variant: variant.case):
        is_right &= race(list(group), target, tables[format_of(case)])
        torch.cuda.empty_cache()
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            TunedTable(tables[format_of(case)]).write(options.save / f"{format_of(case)}.json")
    sys.exit(0 if is_right else "some variants failed, or gave wrong results")


if __name__ == "__main__":
    main()
