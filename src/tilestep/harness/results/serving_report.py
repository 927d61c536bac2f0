"""The rows of a serving benchmark, and the table that shows them."""

import math
import shlex
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich import box
from rich.table import Table

from tilestep.harness.results.serving_file import PLUGIN, SIDES, STOCK, ServingRun, Side, Timings
from tilestep.harness.serving.busy_time import busy_by_category
from tilestep.harness.serving.loads import Load

THROUGHPUT, BUSY = "output tokens/s", "card busy, ms"
STEP, LAYER, LAYER_LAUNCHES = "median step, ms", "delta-rule layer, us", "launches in that layer"
HOST, EXPERTS = "host's time for a step, ms", "distinct experts in a step"
SAME_FLAGS = "same flags"  # The key of stock's values with the plugin's flags. STOCK has those with its best.
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "end to end"}
_CACHED, _LAUNCHES = "prompt tokens from the cache, %", "launches"
_STEP_TOKENS = "tokens in that step"


@dataclass
class Row:
    """One figure under one load: each side's value in each repeat."""

    label: str
    values: dict[str, list[float]]

    def median(self, side: str) -> float | None:
        return statistics.median(self.values[side]) if side in self.values else None

    @property
    def speedups(self) -> list[float]:
        """The speed-up in each repeat, in which both sides had the same prompts. Above 1, the plugin is better."""
        pairs = list(zip(self.values.get(STOCK, ()), self.values.get(PLUGIN, ()), strict=False))
        if self.label in (_CACHED, _LAUNCHES, LAYER_LAUNCHES) or not all(map(all, pairs)):
            return []
        return [plugin / stock if self.label == THROUGHPUT else stock / plugin for stock, plugin in pairs]

    def describe_speedup(self) -> str:
        if not (ratios := self.speedups):
            return ""
        return f"{statistics.median(ratios):.2f}" + (f" ({min(ratios):.2f}-{max(ratios):.2f})" * (len(ratios) > 1))


class Choice(NamedTuple):
    flags: list[str]  # Beyond those that both sides had.
    timings: Timings


def best_stock(stock: Side, load: Load) -> tuple[Choice, Choice]:
    """Stock's best flags by the wall clock, and by the card's time for a step. Where the host is slow, they differ."""
    choices = [Choice([], stock.loads[load.name])]
    choices += [Choice(each.flags, each.loads[load.name]) for each in stock.variants if each.failure is None]

    def speed(choice: Choice) -> float:
        return statistics.median(repeat.output_tokens_per_second for repeat in choice.timings.repeats)

    def step(choice: Choice) -> float:
        return (choice.timings.profile and choice.timings.profile.step_ms) or math.inf

    return max(choices, key=speed), min(choices, key=step)


def rows_of(run: ServingRun, load: Load) -> dict[str, Row]:
    columns: dict[str, Timings] = {}
    if stock := run.sides.get(STOCK):
        own, (by_wall, by_card) = stock.loads[load.name], best_stock(stock, load)
        columns[STOCK] = Timings(by_wall.timings.repeats, by_card.timings.profile, own.routing)
        columns[SAME_FLAGS] = replace(own, routing=None)
    if plugin := run.sides.get(PLUGIN):
        columns[PLUGIN] = plugin.loads[load.name]
    rows: dict[str, Row] = {}
    for name, timings in columns.items():
        for label, value in _figures(timings):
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
        if repeat.host_step_ms is not None:
            yield HOST, repeat.host_step_ms
    if profile := timings.profile:
        yield BUSY, sum(profile.kernel_ms.values())
        yield from ((f"  {category}", time) for category, time in busy_by_category(profile.kernel_ms).items())
        yield _LAUNCHES, profile.launches
        of_a_step = {STEP: profile.step_ms, LAYER: profile.layer_us, LAYER_LAUNCHES: profile.layer_launches}
        yield from ((label, value) for label, value in of_a_step.items() if value is not None)
    if routing := timings.routing:
        yield EXPERTS, routing.experts
        yield _STEP_TOKENS, routing.tokens


def format_figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{_decimals(value)}f}"


def _decimals(value: float) -> int:
    return 0 if value >= 100 or not value or isinstance(value, int) else 1 if value >= 10 else 2


def heading(run: ServingRun) -> str:
    machine = next(iter(run.sides.values())).machine
    lines = [
        run.setup.model,
        ", ".join(value if key == "device" else f"{key} {value}" for key, value in machine.items()),
    ]
    if run.setup.arguments:
        lines.append(f"{run.engine.lower()} serve ... {shlex.join(run.setup.arguments)}")
    return "\n".join(lines)


def table(run: ServingRun) -> Table:
    made = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    titles: dict[str, str] = {STOCK: STOCK, PLUGIN: PLUGIN}
    if _has_variants(run):
        titles = {SAME_FLAGS: STOCK, STOCK: "best stock", PLUGIN: PLUGIN}
    for title in ("load", "", *titles.values(), "speed-up (range)"):
        made.add_column(title, justify="right" if title in titles.values() else "left", overflow="fold")
    for load in run.setup.loads:
        about = iter((load.name, *load.describe().split(", "), f"{run.setup.repeats} x {load.prompts} prompts"))
        for label, row in rows_of(run, load).items():
            figures = (format_figure(row.median(column)) for column in titles)
            made.add_row(next(about, ""), label, *figures, row.describe_speedup())
        made.add_section()
    for name, count in plugin.parts.items() if (plugin := run.sides.get(PLUGIN)) else ():
        made.add_row(
            "served", name, *[""] * (len(titles) - 1), f"{count['served']:,}", f"{count['declined']:,} handed back"
        )
    return made


def _has_variants(run: ServingRun) -> bool:
    return bool((stock := run.sides.get(STOCK)) and any(variant.failure is None for variant in stock.variants))


def describe_best_stock(stock: Side, load: Load) -> str:
    by_wall, by_card = (
        f"adds {shlex.join(choice.flags)}" if choice.flags else "has the same flags"
        for choice in best_stock(stock, load)
    )
    return by_wall if by_wall == by_card else f"{by_wall} by the wall clock, and {by_card} by the card's time"


def notes(run: ServingRun) -> Iterator[str]:
    if stock := run.sides.get(STOCK):
        for load in run.setup.loads if _has_variants(run) else ():
            yield f"Under {load.name}, best stock {describe_best_stock(stock, load)}."
        for variant in stock.variants:
            if variant.failure is not None:
                yield f"Stock did not run with {shlex.join(variant.flags)}: {variant.failure}"
    for which, side in run.sides.items():
        if side.start_seconds is not None:
            yield f"The {which} server took {side.start_seconds:.0f} s to start."
    for name, count in plugin.parts.items() if (plugin := run.sides.get(PLUGIN)) else ():
        for reason, times in count["reasons"].items():
            yield f"Handed back to {run.engine}, {times:,} of {name}: {reason}"
    if verdict := run.verdict:
        yield verdict.describe()
    else:
        missing = next(side for side in SIDES if side not in run.sides)
        yield f"The {missing} side has not run. Store it with `--side {missing} --json`, and pass both files to --from."
