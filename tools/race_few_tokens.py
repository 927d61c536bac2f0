"""Race tiles and regimes for the kernels of a round with drafts, on a GPU. All variants first compile on every core.

Each line has a case, its limit, and its variants from the fastest. A variant is checked before it is timed.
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
from itertools import groupby
from typing import Any, NamedTuple
from unittest import mock

import torch

from tilestep._runtime.plans import forget_plans
from tilestep.harness.cases import Case
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import grid
from tilestep.harness.families.delta import tables as delta
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.tables import around_delta_rule
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.measure.timing import time_calls

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
FP8_FORMATS = ("fp8_block", "fp8_block_w8a16")


class Variant(NamedTuple):
    case: Case
    chooser: str  # The module whose `tuned_or` picks the tiles.
    tiles: dict[str, int]
    matvec_tokens: int = 4  # The most tokens that the MoE's matrix-vector kernels take.


def variants() -> Iterator[Variant]:
    rings = grid(warps=(4,), chunk=(32,), stages=(1, 2, 3), registers=(128, 168))
    rings += grid(warps=(8,), chunk=(32, 64), stages=(2,), registers=(80, 128))
    for batch in ((1,), (32,), (128,), (1, 3), (4, 3), (32, 3)):
        for tiles in rings if batch[0] > 4 else grid(chunk=(32, 64, 128)):
            yield Variant(delta.ring(delta.QWEN, *batch), "recurrent.gated_delta.tiles", tiles)
    for tokens in (1, 32):
        for tiles in grid(block_n=(64, 128), block_k_bytes=(128, 256), stages=(3, 4)):
            yield Variant(HeadCase(f"draft head, {tokens}", tokens, 2048, 248320), "linear.shortlist.launcher", tiles)
    experts = [{}, *grid(up_block_n=(32, 64), up_stages=(4, 6), down_block_n=(64, 128))]
    for format in FP8_FORMATS:
        for count, each in ((1, 2), (1, 4), (4, 1), (4, 4)):
            case = MoeCase(
                f"experts {format}, {count} x {each}", count * each, 2048, 512, 256, 8, format=format, run_of=each
            )
            yield from (Variant(case, "moe.tiles", tiles, matvec_tokens=1) for tiles in experts)
            yield Variant(case, "moe.tiles", {})
        for case in around_delta_rule(2048, delta.QWEN, format, 4):
            for tiles in [{}, *grid(block_n=(16, 32), splits=(1,), stages=(4, 8))]:
                yield Variant(case, "linear.tiles", tiles)


def chosen(variant: Variant) -> ExitStack:
    def tuned_or(default: Any, key: object) -> Any:
        return replace(default, **variant.tiles) if variant.tiles.keys() <= vars(default).keys() else default

    forget_plans()
    patches = ExitStack()
    patches.enter_context(mock.patch(f"tilestep.{variant.chooser}.tuned_or", tuned_or))
    patches.enter_context(mock.patch("tilestep.moe.matvec.tiles.MAX_TOKENS", variant.matvec_tokens))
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
    listed = [variant for variant in variants() if re.search(options.match, variant.case.label)]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        faults = list(pool.map(check, listed))
    for case, group in groupby(zip(listed, faults, strict=True), lambda pair: pair[0].case):
        comparison, times = FAMILIES[case.family].compare(case, case.timed_arguments(DEVICE)), []
        for variant, fault in group:
            name = (
                " ".join([*map(str, variant.tiles.values()), *["tiled"] * (variant.matvec_tokens == 1)]) or "as it is"
            )
            if fault:
                print(f"{case.label}: {name}: {fault}")
                continue
            with chosen(variant):
                times.append((time_calls([partial(case.run, given) for given in comparison.rotation], DEVICE), name))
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
