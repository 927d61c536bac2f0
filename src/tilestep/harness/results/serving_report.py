"""The rows of a serving benchmark, and the table that shows them."""

import shlex
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.table import Table

from tilestep.harness.results.serving_file import PLUGIN, SIDES, STOCK, ServingRun, Timings
from tilestep.harness.serving.busy_time import busy_by_category
from tilestep.harness.serving.loads import Load

THROUGHPUT, BUSY = "output tokens/s", "card busy, ms"
STEP, LAYER, LAYER_LAUNCHES = "median step, ms", "delta-rule layer, us", "launches in that layer"
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "end to end"}
_CACHED, _LAUNCHES = "prompt tokens from the cache, %", "launches"


@dataclass
class Row:
    """One figure under one load: each side's value in each repeat."""

    label: str
    values: dict[str, list[float]]

    def median(self, side: str) -> float | None:
        return statistics.median(self.values[side]) if side in self.values else None

    @property
    def speedups(self) -> list[float]:
        """For each repeat, in which both sides had the same prompts. Above 1, the plugin is better."""
        pairs = list(zip(self.values.get(STOCK, ()), self.values.get(PLUGIN, ()), strict=False))
        if self.label in (_CACHED, _LAUNCHES, LAYER_LAUNCHES) or not all(map(all, pairs)):
            return []
        return [plugin / stock if self.label == THROUGHPUT else stock / plugin for stock, plugin in pairs]

    def describe_speedup(self) -> str:
        if not (ratios := self.speedups):
            return ""
        return f"{statistics.median(ratios):.2f}" + (f" ({min(ratios):.2f}-{max(ratios):.2f})" * (len(ratios) > 1))


def rows_of(run: ServingRun, load: Load) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for name, side in run.sides.items():
        for label, value in _figures(side.loads[load.name]):
            rows.setdefault(label, Row(label, {})).values.setdefault(name, []).append(value)
    return rows


def _figures(timings: Timings) -> Iterator[tuple[str, float]]:
    for repeat in timings.repeats:
        yield THROUGHPUT, repeat.output_tokens_per_second
        for key, name in _LATENCIES.items():
            for kind, values in (("median", repeat.median_ms), ("p99", repeat.p99_ms)):
                if key in values:
                    yield f"{name} {kind}, ms", values[key]
        yield _CACHED, 100 * repeat.cached_tokens / max(repeat.prompt_tokens, 1)
    if profile := timings.profile:
        yield BUSY, sum(profile.kernel_ms.values())
        yield from ((f"  {category}", time) for category, time in busy_by_category(profile.kernel_ms).items())
        yield _LAUNCHES, profile.launches
        of_a_step = {STEP: profile.step_ms, LAYER: profile.layer_us, LAYER_LAUNCHES: profile.layer_launches}
        yield from ((label, value) for label, value in of_a_step.items() if value is not None)


def format_figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f}"


def heading(run: ServingRun) -> str:
    machine = next(iter(run.sides.values())).machine
    lines = [
        run.setup.model,
        ", ".join(value if key == "device" else f"{key} {value}" for key, value in machine.items()),
    ]
    if run.setup.arguments:
        lines.append(f"vllm serve ... {shlex.join(run.setup.arguments)}")
    return "\n".join(lines)


def table(run: ServingRun) -> Table:
    made = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for title in ("load", "", *SIDES, "speed-up (range)"):
        made.add_column(title, justify="right" if title in SIDES else "left", overflow="fold")
    for load in run.setup.loads:
        about = iter((load.name, *load.describe().split(", "), f"{run.setup.repeats} x {load.prompts} prompts"))
        for label, row in rows_of(run, load).items():
            made.add_row(next(about, ""), label, *(format_figure(row.median(s)) for s in SIDES), row.describe_speedup())
        made.add_section()
    for name, count in plugin.parts.items() if (plugin := run.side(PLUGIN)) else ():
        made.add_row("served", name, "", f"{count['served']:,}", f"{count['declined']:,} handed back")
    return made


def notes(run: ServingRun) -> Iterator[str]:
    for which, side in run.sides.items():
        if side.start_seconds is not None:
            yield f"The {which} server took {side.start_seconds:.0f} s to start."
    for name, count in plugin.parts.items() if (plugin := run.side(PLUGIN)) else ():
        for reason, times in count["reasons"].items():
            yield f"Handed back to vLLM, {times:,} of {name}: {reason}"
    if verdict := run.verdict:
        yield verdict.describe()
    else:
        missing = next(side for side in SIDES if not run.side(side))
        yield f"The {missing} side has not run. Store it with `--side {missing} --json`, and pass both files to --from."
