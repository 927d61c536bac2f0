"""Time every row of `tilestep bench` in two source trees by turns, and exit with 1 if the second is slower in any.

    mkdir before && git archive REV src | tar -x -C before
    python tools/compare_trees.py before/src src

Each tree has a process of its own. Only our operators are timed, and only a row with changing token counts checks its
result, so run `tilestep check` too. The same launch can take 9% longer in one process than in another, so a row that
seems slower is timed again in new ones, and each tree's fastest time counts.
"""

import argparse
import multiprocessing
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

Times = dict[str, float]  # Microseconds a call, "device" and "eager".
ATTEMPTS, TURNS = 5, 4
EAGER_BELOW_US, EAGER_SECONDS = 50, 0.03
_built: dict[str, Any] = {}  # A worker's current row.


def enter(tree: Path) -> None:
    sys.path.insert(0, str(tree))
    import tilestep

    if not Path(tilestep.__file__).is_relative_to(tree):
        raise SystemExit(f"{tree} holds no tilestep")


@cache
def device() -> Any:
    import torch

    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@cache
def cases() -> dict[str, Any]:
    from tilestep.harness.families import FAMILIES
    from tilestep.harness.measure.bench import Changing

    on_gpu = device().type == "cuda"
    rows = [case for family in FAMILIES.values() for case in family.benchmarks(on_gpu, False)]
    rows += [Changing(case) for family in FAMILIES.values() for case in family.changing if on_gpu]
    return {f"{case.family}: {case.label}": case for case in rows}


def names() -> list[str]:
    return list(cases())


def compile_row(name: str) -> None:
    import torch

    case = cases()[name]
    if hasattr(case, "whole"):
        time_row(name)
    else:
        case.run(case.timed_arguments(device()))
    torch.cuda.empty_cache()


def build_row(name: str) -> None:
    from tilestep.harness.families import FAMILIES

    _built.clear()
    if not hasattr(case := cases()[name], "whole"):
        comparison = FAMILIES[case.family].compare(case, case.timed_arguments(device()))
        _built.update(calls=[partial(case.run, given) for given in comparison.rotation], plain=comparison.eager_only)


def time_row(name: str) -> Times:
    import torch

    from tilestep.harness.measure.bench import OURS, measure, time_calls
    from tilestep.harness.measure.timing import wall_times

    if hasattr(case := cases()[name], "whole"):
        return {"eager": measure(case, device()).eager[OURS]}
    torch.cuda.empty_cache()  # Earlier graphs' pools stay reserved until then.
    times = {} if _built["plain"] else {"device": time_calls(_built["calls"], device())}
    if times.get("device", 0) < EAGER_BELOW_US:
        times |= wall_times({"eager": _built["calls"]}, device(), EAGER_SECONDS)
    return times


def pool(tree: Path, processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), enter, (tree.resolve(),))


def is_slower(best: Sequence[Times], limit: float) -> bool:
    return any(best[1].get(kind, 0) > limit * time for kind, time in best[0].items())


def race(workers: Sequence[ProcessPoolExecutor], name: str, best: Sequence[Times], limit: float) -> None:
    """Lower each tree's fastest times in `best`, until the second tree is within the limit or the turns run out."""
    for building in [worker.submit(build_row, name) for worker in workers]:
        building.result()
    for turn in range(TURNS):
        # A card slows down as it heats, so neither tree always goes first.
        for worker, times in list(zip(workers, best, strict=True))[:: -1 if turn % 2 else 1]:
            for kind, time in worker.submit(time_row, name).result().items():
                times[kind] = min(time, times.get(kind, time))
        if not is_slower(best, limit):
            return


def show(name: str, best: Sequence[Times], *verdict: str) -> None:
    pairs = [(kind, then, best[1][kind]) for kind, then in best[0].items() if kind in best[1]]
    shown = (f"{kind} {then:.2f} -> {now:.2f} ({now / then:.3f})" for kind, then, now in pairs)
    print(name, *shown, *verdict, sep="; ", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", nargs=2, type=Path, metavar="TREE", help="a folder that holds the package")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--limit", type=float, default=1.02, help="the ratio above which a row is slower")
    parser.add_argument("--compile", type=int, metavar="N", help="only compile, in N processes for each tree")
    options = parser.parse_args()
    processes, rows = options.compile or 1, None
    for _ in range(ATTEMPTS):
        with pool(options.trees[0], processes) as old, pool(options.trees[1], processes) as new:
            if rows is None:
                before, after = [worker.submit(names) for worker in (old, new)]
                common = [name for name in after.result() if name in before.result()]
                if not (rows := {name: ({}, {}) for name in common if re.search(options.match, name)}):
                    parser.error("no row of both trees matches")
            if options.compile:
                for compiling in [worker.map(compile_row, rows, chunksize=3) for worker in (old, new)]:
                    list(compiling)
                return 0
            for name in list(rows):
                race((old, new), name, rows[name], options.limit)
                if not is_slower(rows[name], options.limit):
                    show(name, rows.pop(name))
        if not rows:
            return 0
    for name, best in rows.items():
        show(name, best, "SLOWER")
    return 1


if __name__ == "__main__":
    sys.exit(main())
