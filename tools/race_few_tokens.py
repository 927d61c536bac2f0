"""Race tiles and regimes for the kernels of a round with drafts, on a GPU. All variants first compile on every core.

Each line has a case, its limit, and its variants from the fastest, with vLLM's own ring where it is installed.
A variant is checked before it is timed.
"""

import argparse
import multiprocessing
import os
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, product
from typing import Any, NamedTuple
from unittest import mock

import torch

from tilestep._runtime.plans import forget_plans
from tilestep.formats.matmul.moe_tiles import MatvecLimits
from tilestep.harness.cases import Case
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import grid
from tilestep.harness.families.block.normed_cases import NormedCase
from tilestep.harness.families.delta import tables as delta
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.tables import around_delta_rule
from tilestep.harness.measure.timing import time_calls

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
MOE, RING = "moe.tiles", "recurrent.gated_delta.tiles"


class Variant(NamedTuple):
    case: Case
    chooser: str  # The module whose `tuned_or` picks the tiles.
    tiles: dict[str, int]
    patch: tuple[str, Any] | None = None  # A name under `tilestep` and another value for it, to take another regime.

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in self.tiles.items()]
        return " ".join([*words, f"other {self.patch[0].rpartition('.')[2]}"] if self.patch else words) or "as it is"


def rings() -> Iterator[Variant]:
    for batch, drafts in product((1, 4, 32, 128), (0, 3)):
        verify = grid(warps=(4,), chunk=(32,), registers=(128, 168))
        for tiles in [{}, *(verify if drafts else grid(warps=(4,), registers=(255,)))]:
            yield Variant(delta.ring(delta.QWEN, batch, drafts), RING, tiles)


def blocks() -> Iterator[Variant]:
    matvec = "formats.fp8.Fp8Block.matvec_limits", MatvecLimits()
    fused, plain_tiles = ("moe.launcher.DECODE_TOKENS", 16), ("formats.fp8._SMALL_MATRIX", 0)
    for case in FAMILIES["block"].benchmarks(True, False):
        is_small_fp8 = (case.format, case.hidden) == ("fp8_block", 2048)
        others = {4: [matvec, plain_tiles] * is_small_fp8, 16: [fused]}.get(case.tokens)
        if others and not isinstance(case, NormedCase):
            yield from (Variant(case, MOE, {}, patch) for patch in (None, *others))


def experts() -> Iterator[Variant]:
    """Each design for neighbouring tokens: a product for each route, or tiles that read each expert once."""
    tiled = "formats.fp8.Fp8Block.matvec_limits", MatvecLimits(weights=0)
    by_route = "moe.matvec.tiles.MatvecShape.suits", _suits
    narrow = [
        *grid(block_m=(8,), up_block_n=(16,), up_warps=(1,), up_stages=(8,)),
        *grid(block_m=(8,), up_block_n=(32,), up_warps=(2,), up_stages=(6, 10)),
        *grid(block_m=(8, 16), up_stages=(6,)),
    ]
    wide = grid(down_block_n=(128, 256), down_block_k_bytes=(128,), down_stages=(2,))
    for case in FAMILIES["moe"].benchmarks(True, False):
        if case.label.endswith("neighbours") and case.tokens <= 16:
            is_shard = case.intermediate == 128
            yield Variant(case, MOE, {})
            yield Variant(case, MOE, {}, by_route)
            others = [{}, *narrow, *(narrow[1] | each for each in wide)] if is_shard else narrow[1:4]
            yield from (Variant(case, MOE, tiles, tiled) for tiles in others)


def projections() -> Iterator[Variant]:
    tiled = "linear.gpu.launcher._few_tokens_sizes", _no_sizes
    for format, tokens in product(("fp8_block", "fp8"), (4, 16)):
        for hidden, heads in ((2048, delta.QWEN), (4096, (2, 8, 128, 128))):
            case = around_delta_rule(hidden, heads, format, tokens)[1]
            case = replace(case, label=f"{case.label}, into {hidden}")
            yield from (Variant(case, "linear.tiles", {}, patch) for patch in (None, tiled))
    for tokens in (1, 4, 16, 32):
        for tiles in grid(block_n=(64, 128), stages=(3,)):
            yield Variant(HeadCase(f"draft head, {tokens}", tokens, 2048, 248320), "linear.shortlist.launcher", tiles)


def _no_sizes(*arguments: Any) -> tuple[int, ...]:
    return ()


def _suits(*arguments: Any) -> bool:
    return True


def variants() -> Iterator[Variant]:
    return chain(rings(), blocks(), experts(), projections())


def chosen(variant: Variant) -> ExitStack:
    def tuned_or(default: Any, key: object) -> Any:
        return replace(default, **variant.tiles) if variant.tiles.keys() <= vars(default).keys() else default

    forget_plans()
    patches = ExitStack()
    patches.enter_context(mock.patch(f"tilestep.{variant.chooser}.tuned_or", tuned_or))
    if variant.patch:
        patches.enter_context(mock.patch(f"tilestep.{variant.patch[0]}", variant.patch[1]))
    return patches


def check(variant: Variant) -> str | None:
    """Return why the variant is out of the race, if it is."""
    try:
        with chosen(variant):
            variant.case.verify(DEVICE)
            variant.case.run(variant.case.timed_arguments(DEVICE))
    except Exception as error:  # Tiles may fail to compile or to fit in any way.
        return f"{type(error).__name__}: {str(error)[-200:]}"
    finally:
        torch.cuda.empty_cache()
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--processes", type=int, default=min(12, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    race([variant for variant in variants() if re.search(options.match, variant.case.label)], options.processes)


def race(listed: list[Variant], processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        faults = list(pool.map(check, listed))
    for case, group in groupby(zip(listed, faults, strict=True), lambda pair: pair[0].case):
        comparison, times = FAMILIES[case.family].compare(case, case.timed_arguments(DEVICE)), []
        for variant, fault in group:
            if fault:
                print(f"{case.label}: {variant}: {fault}")
                continue
            with chosen(variant):
                times.append(
                    (time_calls([partial(case.run, given) for given in comparison.rotation], DEVICE), str(variant))
                )
        for peer in comparison.baselines if case.family == "delta" else ():
            times.append((time_calls([peer.bind(given) for given in comparison.rotation], DEVICE), peer.name))
        limit = min(time_calls(calls, DEVICE) for calls in comparison.rooflines)
        print(
            case.label,
            f"limit {limit:.1f}",
            *(f"{name}: {time:.1f}" for time, name in sorted(times)),
            sep="; ",
            flush=True,
        )
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
