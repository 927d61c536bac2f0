"""Showing and storing benchmark results."""

import datetime
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from tilestep._core.files import write_json
from tilestep.harness.baselines import PLAIN
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.measure.machine import Machine

FORMAT, VERSION = "tilestep-bench", 1
UNIT = "microseconds"
_PEER_MODULES = ("vllm", "fla", "transformers")


def write_results(path: Path, machine: Machine, results: Sequence[Result], *, complete: bool = True) -> None:
    peers = {name: getattr(sys.modules[name], "__version__", "?") for name in _PEER_MODULES if name in sys.modules}
    content = {
        "date": datetime.date.today().isoformat(),
        "machine": machine.describe(),
        "peers": peers,
        "unit": UNIT,
        "complete": complete,
        "results": [asdict(result) for result in results],
    }
    write_json(path, FORMAT, VERSION, content)


def format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def tables(results: Sequence[Result], on_gpu: bool) -> list[Table]:
    """For each family its times, and on a GPU its eager times too."""
    made = []
    for family in dict.fromkeys(result.family for result in results):
        rows = [result for result in results if result.family == family]
        clock = "device time" if on_gpu else "wall time"
        timed = [(row.case, row.limit, row.times) for row in rows if row.times]
        eager = [(row.case, None, row.eager) for row in rows if row.eager]
        made += [_table(f"{family}: {title}, us", some) for title, some in ((clock, timed), ("eager", eager)) if some]
    return made


def _table(title: str, rows: Sequence[tuple[str, float | None, dict[str, float]]]) -> Table:
    names = sorted(
        {name for _, _, times in rows for name in times}, key=lambda name: (name != OURS, name != PLAIN, name)
    )
    limited = any(limit for _, limit, _ in rows)
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("case", overflow="fold")
    for name in [*(["limit"] if limited else []), *names, *(["x limit"] if limited else [])]:
        table.add_column(name, justify="right", style="bold" if name == OURS else "", overflow="fold")
    for case, limit, times in rows:
        cells = [format_time(times.get(name)) for name in names]
        if limited:
            cells = [format_time(limit), *cells, f"{times[OURS] / limit:.2f}" if limit else ""]
        table.add_row(case, *cells)
    return table
