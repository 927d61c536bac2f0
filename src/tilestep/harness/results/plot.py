"""Drawing a run: a panel for each operator, with every entry's time as a multiple of the case's limit."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, check_writable, replacing
from tilestep.harness.baselines import PLAIN
from tilestep.harness.families import FAMILIES
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.results.report import format_time
from tilestep.harness.results.stored import Run

_FORMATS = (".png", ".svg", ".pdf")
_TITLES = {**{name: family.title for name, family in FAMILIES.items()}, "step": "Whole steps"}
# Okabe and Ito's colours, which colour-blind readers can tell apart. The shapes differ too.
_STYLES = {
    OURS: ("#0072B2", "o"),
    "vLLM": ("#D55E00", "s"),
    "vLLM tuned": ("#E69F00", "D"),
    PLAIN: ("#999999", "X"),
    "fla": ("#009E73", "^"),
    "windowed": ("#56B4E9", "v"),
}
_SPARE_STYLES = [("#CC79A7", "P"), ("#009E73", "<"), ("#D55E00", ">"), ("#E69F00", "p"), ("#000000", "*")]
_ROW_INCHES, _COLUMN_INCHES = 0.17, 7.0
_PANEL_ROWS = 4.5  # The room for a panel's title and axis.
_ONE_COLUMN_ROWS = 45
_MOST_ROWS = 1000

Panel = list[Result]


def check_destination(path: Path) -> None:
    """Refuse a hopeless destination before the timing that would fill it."""
    if path.suffix.lower() not in _FORMATS:
        raise FileError(f"cannot write {path}: expected a name that ends in {', '.join(_FORMATS)}")
    check_writable(path)
    import_extra("matplotlib.figure")


def save_figure(path: Path, figure: Any) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=130, facecolor="white")


def draw(run: Run) -> Any:
    """Draw a run as a matplotlib figure, which needs no display and leaves pyplot's state alone."""
    panels = _panels(run.results)
    if not 0 < sum(map(len, panels)) <= _MOST_ROWS:
        raise ValueError(f"there are {sum(map(len, panels))} timed cases to draw; expected 1 to {_MOST_ROWS}")
    names = sorted({name for panel in panels for row in panel for name in row.times}, key=lambda n: (n != OURS, n))
    spare = cycle(_SPARE_STYLES)
    styles = {name: _STYLES.get(name) or next(spare) for name in names}
    columns = _columns(panels)
    size = (_COLUMN_INCHES * len(columns), _ROW_INCHES * max(map(_height, columns)) + 0.6)
    figure = import_extra("matplotlib.figure").Figure(figsize=size, layout="constrained")
    for column, area in zip(columns, figure.subfigures(1, len(columns), squeeze=False)[0], strict=True):
        axes = area.subplots(len(column), 1, squeeze=False, height_ratios=[len(panel) for panel in column])
        for panel, axis in zip(column, axes[:, 0], strict=True):
            _draw_panel(axis, panel, styles)
    keys = {label: key for axis in figure.axes for key, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    look = {"loc": "outside lower center", "ncols": 7, "frameon": False, "fontsize": 9, "columnspacing": 1}
    for label in figure.legend(keys.values(), keys, **look).get_texts():
        label.set_parse_math(False)
    clock = "device time" if run.on_gpu else "wall time"
    note = "" if run.complete else " The run is incomplete."
    figure.suptitle(f"{run.card}: {clock}. Further left is faster.{note}", fontsize=11, parse_math=False)
    return figure


def _panels(results: Sequence[Result]) -> list[Panel]:
    """Group the results into panels by family. Cases with a limit and those without cannot share an axis."""
    panels: dict[tuple[str, bool], Panel] = {}
    for result in results:
        if result.times:
            panels.setdefault((result.family, bool(result.limit)), []).append(result)
    return list(panels.values())


def _height(panels: Sequence[Panel]) -> float:
    return sum(len(panel) + _PANEL_ROWS for panel in panels)


def _columns(panels: list[Panel]) -> list[list[Panel]]:
    if len(panels) == 1 or _height(panels) <= _ONE_COLUMN_ROWS:
        return [panels]
    return min(([panels[:cut], panels[cut:]] for cut in range(1, len(panels))), key=lambda two: max(map(_height, two)))


def _draw_panel(axis: Any, rows: Panel, styles: dict[str, tuple[str, str]]) -> None:
    relative = bool(rows[0].limit)
    for name, (colour, marker) in styles.items():
        points = [(row.times[name] / (row.limit or 1), y) for y, row in enumerate(rows) if name in row.times]
        if points:
            look = {"markersize": 6, "zorder": 4} if name == OURS else {"markersize": 4.5, "zorder": 3}
            axis.plot(*zip(*points, strict=True), linestyle="", marker=marker, color=colour, label=name, **look)
    if relative:
        axis.axvline(1, color="black", linewidth=1, label="limit")
    axis.set_title(_TITLES.get(rows[0].family, rows[0].family), loc="left", size=10, weight="bold", parse_math=False)
    axis.set_xlabel("time / limit, which only moves the same bytes" if relative else "microseconds", size=8)
    axis.set_yticks(range(len(rows)), [row.case for row in rows], parse_math=False)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    _scale(axis)
    axis.tick_params(labelsize=7.5, length=0, which="both")
    axis.grid(color="#E6E6E6", linewidth=0.6)
    axis.spines[:].set_visible(False)
    if all(OURS in row.times for row in rows):
        margin = axis.secondary_yaxis("right")
        margin.set_yticks(range(len(rows)), [f"{format_time(row.times[OURS])} µs" for row in rows])
        margin.tick_params(labelsize=7.5, length=0, labelcolor=_STYLES[OURS][0])
        margin.spines[:].set_visible(False)


def _scale(axis: Any) -> None:
    """Make the x axis logarithmic, with plain numbers, and more of them where the range is short."""
    ticker = import_extra("matplotlib.ticker")
    axis.set_xscale("log")
    low, high = axis.get_xlim()
    steps = (1, 1.25, 1.5, 2, 3, 4, 6, 8) if high < 8 * low else (1, 2, 5) if high < 1000 * low else (1,)
    axis.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=99))
    axis.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.xaxis.set_minor_locator(ticker.NullLocator())
