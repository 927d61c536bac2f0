"""Drawing a serving benchmark: the plugin's speed-up under each load, and where the card's time goes."""

import statistics
from typing import Any

from tilestep._core.extras import import_extra
from tilestep.harness.results.serving_file import SIDES, ServingRun
from tilestep.harness.results.serving_report import BUSY, THROUGHPUT, rows_of
from tilestep.harness.serving.busy_time import busy_by_category

_FIGURES = (THROUGHPUT, "TTFT median, ms", "TPOT median, ms", "end to end median, ms", BUSY)
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#999999")  # Okabe and Ito's.


def draw_serving(run: ServingRun) -> Any:
    if len(run.sides) < len(SIDES):
        raise ValueError("--plot needs both sides; pass the other one's file to --from too")
    profiled = all(timings.profile for side in run.sides.values() for timings in side.loads.values())
    size = (6.5 * (1 + profiled), 1.5 + 1.1 * len(run.setup.loads))
    figure = import_extra("matplotlib.figure").Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, 1 + profiled, squeeze=False)[0]
    _draw_speedups(axes[0], run)
    if profiled:
        _draw_busy_time(axes[1], run)
    for axis in axes:
        axis.invert_yaxis()
        axis.tick_params(labelsize=8, length=0)
        axis.spines[:].set_visible(False)
    device = next(iter(run.sides.values())).machine.get("device", "")
    figure.suptitle(f"{run.setup.model}\n{device}", fontsize=11, parse_math=False)
    return figure


def _draw_speedups(axis: Any, run: ServingRun) -> None:
    labels: list[str] = []
    for index, load in enumerate(run.setup.loads):
        rows, colour = rows_of(run, load), _COLOURS[index % len(_COLOURS)]
        for row in (rows[name] for name in _FIGURES if name in rows and rows[name].speedups):
            axis.hlines(len(labels), min(row.speedups), max(row.speedups), colour)
            axis.plot(statistics.median(row.speedups), len(labels), "o", color=colour)
            labels.append(f"{load.name}: {row.label.removesuffix(', ms')}")
    axis.axvline(1, color="black", linewidth=1)
    axis.set_yticks(range(len(labels)), labels, parse_math=False)
    axis.set_xlabel("speed-up over stock, with its range over the repeats", size=9)
    axis.grid(color="#E6E6E6", linewidth=0.6)


def _draw_busy_time(axis: Any, run: ServingRun) -> None:
    rows = {load.name: rows_of(run, load) for load in run.setup.loads}
    bars = [(load, side) for load in rows for side in SIDES]
    ends = [0.0] * len(bars)
    for category, colour in zip(busy_by_category({}), _COLOURS, strict=True):
        widths = [
            100 * rows[load][f"  {category}"].values[side][0] / (rows[load][BUSY].values[SIDES[0]][0] or 1)
            for load, side in bars
        ]
        axis.barh(range(len(bars)), widths, left=ends, color=colour, label=category)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axis.set_yticks(range(len(bars)), [f"{load}: {side}" for load, side in bars], parse_math=False)
    axis.set_xlabel("the card's busy time, in % of stock's", size=9)
    axis.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False, fontsize=8)
