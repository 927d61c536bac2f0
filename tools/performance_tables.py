"""Rewrite the tables of figures in the docs, and the gains that `tilestep explain` quotes, from docs/results.

Each table follows a comment that names its files and its kind, such as `<!-- h100+h100-layers: losses -->`. In the
table of models, a row that links to a run of `model_figures.py` gets that run's figures after the link.
"""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tilestep.harness.explain.flags import read_flags
from tilestep.harness.explain.gains import GAINS, Gain, LoadGain
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.results.report import format_time
from tilestep.harness.results.serving_file import PLUGIN, SIDES, STOCK, ServingRun, Variant
from tilestep.harness.results.serving_report import BUSY, HOST, STEP, THROUGHPUT, Row, format_figure, rows_of
from tilestep.harness.results.stored import Run
from tilestep.harness.serving.loads import Load

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
MODELS = DOCS / "models.md"
PAGES = (PAGE, MODELS, DOCS / "contributing" / "benchmarks.md")
MODEL_LOADS = ((1, 64), (4, 64), (16, 64), (32, 64), (64, 64), (1, 512), (1, 8000))  # Requests, and their prompts.
# Our own other gather, and on a GPU plain PyTorch, are no peers. The projections have no other.
PEERS, PLAIN_PEERS = ("vLLM", "vLLM tuned", "fla"), ("PyTorch", "transformers")
EAGER_CASES = ("prefill D=2048, 1 x 64", "update D=8192, batch 1", "1 x 1, padded to 8192", "Qwen3-Next int8, 1 token")
FAMILIES = {
    "conv": "Conv", "slots": "Slots", "moe": "Experts", "block": "Whole MoE blocks", "delta": "Gated delta rule",
    "linear": "Norms and projections",
}  # fmt: skip


def markdown(header: list[str], rows: Iterable[list[str]], align: str = "---:") -> str:
    lines = [header, ["---", *[align] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def marked(value: float, is_loss: bool) -> str:
    return f"**{value:.2f}**" if is_loss else f"{value:.2f}"


def span(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def over_best_peer(result: Result) -> float | None:
    times = result.times
    peers = [times[name] for name in PEERS if name in times] or [times[name] for name in PLAIN_PEERS if name in times]
    return round(times[OURS] / min(peers), 2) if peers else None


def summary(results: list[Result]) -> str:
    rows = []
    for family, title in FAMILIES.items():
        timed = [result for result in results if result.family == family and result.limit]
        ratios, of_limit = list(map(over_best_peer, timed)), [each.times[OURS] / each.limit for each in timed]
        medians = (f"{statistics.median(each):.2f}" for each in (of_limit, ratios))
        rows.append([title, str(len(ratios)), *medians, span(ratios), str(sum(each > 1 for each in ratios))])
    return markdown(["Operators", "Cases", "Median x limit", "Median x best peer", "Its range", "Cases lost"], rows)


def losses(results: list[Result]) -> str:
    """Cases that differ only after their first comma share a row."""
    lost = defaultdict(list)
    for result in results:
        if result.limit and (ratio := over_best_peer(result)) > 1:
            layer, _, size = result.case.partition(", ")
            lost[f"{FAMILIES[result.family]}: {layer}"].append(f"{size}: {ratio:.2f}")
    rows = ([layer, "; ".join(sizes)] for layer, sizes in lost.items())
    return markdown(["Layer", "Our time over the best peer's"], rows, align="---")


def every_case(results: list[Result]) -> str:
    rows = []
    for result in results:
        times, ratio = (result.limit, result.times[OURS], result.times.get("vLLM")), over_best_peer(result)
        rows.append([result.case, *map(format_time, times), marked(ratio, ratio > 1) if ratio else ""])
    return markdown(["Case", "Limit", OURS, "vLLM", "x vLLM"], rows)


def eager(results: list[Result]) -> str:
    chosen = [(result.case, result.eager) for result in results if result.case in EAGER_CASES or not result.times]
    return markdown(
        ["Case", OURS, "vLLM"], ([case, format_time(t[OURS]), format_time(t["vLLM"])] for case, t in chosen)
    )


def models(path: Path) -> str:
    cells = defaultdict(list)
    for row in json.loads(path.read_text())["results"]:
        times = (row[key] for key in ("first_token_ms", "per_token_ms"))
        cells[row["model"]].append(" / ".join(f"{time:.1f}" if time else "does not fit" for time in times))
    return markdown(["Model", "40 prompts", "1 prompt"], ([model, *each] for model, each in cells.items()))


def figures_of(runs: list[ServingRun]) -> Iterator[tuple[Load, dict[str, Row]]]:
    """Under each load, our side is that of the first run that has the load, and stock is at its best of them all."""
    for load in dict.fromkeys(load for run in runs for load in run.setup.loads):
        first, *others = (run for run in runs if load in run.setup.loads)
        stock = first.sides[STOCK]
        variants = [*stock.variants, *(Variant(run.setup.arguments, run.sides[STOCK].loads) for run in others)]
        sides = {**first.sides, STOCK: replace(stock, variants=variants)}
        yield load, rows_of(ServingRun(replace(first.setup, loads=[load]), sides), load)


def speedup(row: Row) -> str:
    return marked(value := round(statistics.median(row.speedups), 2), value < 1)


def compared(row: Row | None) -> list[str]:
    """Best stock's figure and the plugin's, and then the speed-up."""
    return [" / ".join(format_figure(row.median(side)) for side in SIDES), speedup(row)] if row else ["", ""]


def serving(runs: list[ServingRun]) -> str:
    columns = {"Step, ms": STEP, "Tokens/s": THROUGHPUT, "TPOT, ms": "TPOT median, ms", "TTFT, ms": "TTFT median, ms"}
    header, rows = ["Load", "Requests", *(cell for title in columns for cell in (title, "x")), "Host, ms"], []
    for load, figures in figures_of(runs):
        cells = [cell for label in columns.values() for cell in compared(figures.get(label))]
        rows.append([f"`{load.name}`", str(load.concurrency), *cells, compared(figures[HOST])[0]])
    return markdown(header, rows)


def formats(runs: list[ServingRun]) -> str:
    rows = []
    for run in runs:
        figures = {load.name: rows_of(run, load) for load in run.setup.loads}
        cells = [f"{speedup(each[THROUGHPUT])} / {speedup(each[BUSY])}" for each in figures.values()]
        rows.append([run.setup.model, *cells])
    return markdown(["Model", *(f"`{name}`" for name in figures)], rows)


OF_SERVERS = {"serving": serving, "formats": formats}
OF_OPERATORS = {"summary": summary, "losses": losses, "cases": every_case, "eager": eager}
TABLE = re.compile(r"(<!-- (\S+): (\w+) -->\n)(?:\|.*\n)*")
MODEL_ROW = re.compile(r"\[\d*\]\((results/models/\S+)\) \|.*")


def paths_of(files: str, kind: str) -> list[Path]:
    return [DOCS / "results" / ("serving" * (kind in OF_SERVERS)) / f"{name}.json" for name in files.split("+")]


def table(files: str, kind: str) -> str:
    paths = paths_of(files, kind)
    if kind in OF_SERVERS:
        return OF_SERVERS[kind](list(map(ServingRun.read, paths)))
    if kind in OF_OPERATORS:
        return OF_OPERATORS[kind]([result for path in paths for result in Run.read(path).results])
    return models(*paths)


def step_gains(run: dict[str, Any]) -> dict[tuple[int, int], float]:
    """By requests and their prompts' tokens, the median step of the fastest stock server over ours."""
    found = {}
    for name, sides in run["loads"].items():
        load, stock = Load.parse(name), min(step for side, (step, _) in sides.items() if side != PLUGIN)
        found[load.concurrency, load.input_tokens] = round(stock / sides[PLUGIN][0], 2)
    return found


def model_row(file: str) -> str:
    run = json.loads((DOCS / file).read_text())
    cells = [marked(gain, gain < 1) if gain else "" for gain in map(step_gains(run).get, MODEL_LOADS)]
    return f"[{run['layers']}]({file}) | {' | '.join(cells)} |"


def with_tables(page: str) -> str:
    page = MODEL_ROW.sub(lambda found: model_row(found[1]), page)
    return TABLE.sub(lambda found: found[1] + table(found[2], found[3]), page)


def gains() -> str:
    """What `tilestep explain` quotes: the pages' servers in brief, but for the models' runs with few layers."""
    groups = []
    for _, files, kind in TABLE.findall(PAGE.read_text()):
        if kind in OF_SERVERS:
            runs = list(map(ServingRun.read, paths_of(files, kind)))
            groups += [runs] if kind == "serving" else [[run] for run in runs]
    others = [json.loads((DOCS / file).read_text()) for file in MODEL_ROW.findall(MODELS.read_text())]
    whole = [run for run in others if run["layers"] == PRESETS[run["preset"]].config["num_hidden_layers"]]
    every = [*map(gain_of, groups), *map(gain_of_model, whole)]
    return "[\n" + ",\n".join(msgspec.json.encode(gain).decode() for gain in every) + "\n]\n"


def gain_of_model(run: dict[str, Any]) -> Gain:
    names = {64: "decode", 8000: "long"}
    loads = [LoadGain(names[n], requests, None, gain) for (requests, n), gain in step_gains(run).items() if n in names]
    return Gain(
        **{key: run[key] for key in ("preset", "format", "layers", "drafts", "ranks")}, card=run["machine"]["device"],
        engine="vLLM", release=run["machine"]["vllm"], has_replay_ssm=True, is_over_best_stock=True, loads=loads,
    )  # fmt: skip


def gain_of(runs: list[ServingRun]) -> Gain:
    run, loads = runs[0], []
    preset, layers, format = re.fullmatch(r"(\S+), (\d+) layers of random (\S+) weights", run.setup.model).groups()
    speculation, machine = read_flags(run.setup.arguments)[0].speculative_config, run.sides[STOCK].machine
    for load, figures in figures_of(runs):
        ratios = [row and row.speedups for row in map(figures.get, (THROUGHPUT, STEP))]
        medians = [round(statistics.median(each), 2) if each else None for each in ratios]
        loads += [LoadGain(load.name, load.concurrency, *medians)] * (load in run.setup.loads)
    replays = [bool({"--use-replayssm", "--enable-linear-replayssm"} & {*each.setup.arguments}) for each in runs]
    return Gain(
        preset=preset, format=format, layers=int(layers), card=machine["device"], engine=run.engine,
        release=machine[run.engine.lower()], drafts=speculation.num_speculative_tokens if speculation else 0,
        has_replay_ssm=replays[0], is_over_best_stock=any(replays) or bool(run.sides[STOCK].variants), loads=loads,
    )  # fmt: skip


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    GAINS.write_text(gains())
