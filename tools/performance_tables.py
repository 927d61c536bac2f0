"""Rewrite the tables of docs/performance.md, and the gains that `tilestep explain` quotes, from docs/results.

Each table follows a comment that names it, such as `<!-- h100: conv -->`. A `formats` table joins several files with +.
"""

import json
import re
import statistics
from dataclasses import replace
from pathlib import Path

import msgspec

from tilestep.harness.explain.flags import read_flags
from tilestep.harness.explain.gains import GAINS, Gain, LoadGain
from tilestep.harness.measure.bench import OURS, REPEATED, Result
from tilestep.harness.results.report import format_time
from tilestep.harness.results.serving_file import SIDES, STOCK, ServingRun
from tilestep.harness.results.serving_report import (
    BUSY,
    EXPERTS,
    HOST,
    STEP,
    THROUGHPUT,
    Row,
    best_stock,
    format_figure,
    rows_of,
)
from tilestep.harness.results.stored import Run

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
PEERS = ("vLLM", "vLLM tuned", "fla")
EAGER_CASES = ("prefill D=2048, 1 x 64", "update D=8192, batch 1", "1 x 1, padded to 8192", "Qwen3-Next int8, 1 token")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def ratio(ours: float, peers: list[float]) -> str:
    """In bold where we lose."""
    if not peers:
        return ""
    value = ours / min(peers)
    return f"**{value:.2f}**" if value > 1 else f"{value:.2f}"


def race(results: list[Result], peers: tuple[str, ...], others: tuple[str, ...] = ()) -> str:
    names = [name for name in (OURS, *others, *peers) if any(name in result.times for result in results)]
    rows = [
        [
            result.case,
            format_time(result.limit),
            *(format_time(result.times.get(name)) for name in names),
            f"{result.times[OURS] / result.limit:.2f}",
            ratio(result.times[OURS], [result.times[name] for name in peers if name in result.times]),
        ]
        for result in results
        if result.limit
    ]
    return markdown(["Case", "Limit", *names, "x limit", "x best peer"], rows)


def eager(results: list[Result]) -> str:
    chosen = [(result.case, result.eager) for result in results if result.case in EAGER_CASES or not result.times]
    rows = [[case, format_time(t[OURS]), format_time(t["vLLM"]), ratio(t[OURS], [t["vLLM"]])] for case, t in chosen]
    return markdown(["Case", OURS, "vLLM", "x vLLM"], rows)


def changing(results: list[Result]) -> str:
    pairs = {r.case.removesuffix(", changing token counts"): (r.eager[OURS], r.eager[REPEATED]) for r in results}
    rows = [[case, format_time(new), format_time(seen), f"{new / seen:.2f}"] for case, (new, seen) in pairs.items()]
    return markdown(["Case", "New token count", "Repeated count", "x repeated"], rows)


def speedup(row: Row) -> str:
    """In bold where we lose."""
    value = f"{statistics.median(row.speedups):.2f}"
    return f"**{value}**" if float(value) < 1 else value


def compared(row: Row | None) -> list[str]:
    """Best stock's figure and the plugin's, and then the speed-up."""
    return [" / ".join(format_figure(row.median(side)) for side in SIDES), speedup(row)] if row else ["", ""]


def replays(flags: list[str]) -> str:
    return "Yes" if "--use-replayssm" in flags else "No"


def by_the_wall(run: ServingRun) -> str:
    rows = []
    for load in run.setup.loads:
        figures, (best, _) = rows_of(run, load), best_stock(run.sides[STOCK], load)
        cells = [
            cell for row in (THROUGHPUT, "TTFT median, ms", "TPOT median, ms") for cell in compared(figures.get(row))
        ]
        rows.append([f"`{load.name}`", str(load.concurrency), *cells, replays(best.flags)])
    return markdown(["Load", "Requests", "Tokens/s", "x", "TTFT, ms", "x", "TPOT, ms", "x", "ReplaySSM"], rows)


def by_the_step(run: ServingRun) -> str:
    rows = []
    for load in run.setup.loads:
        figures, (_, best) = rows_of(run, load), best_stock(run.sides[STOCK], load)
        cells = [*compared(figures[STEP]), compared(figures[HOST])[0], format_figure(figures[EXPERTS].median(STOCK))]
        rows.append([f"`{load.name}`", str(load.concurrency), *cells, replays(best.flags)])
    return markdown(["Load", "Requests", "Card, ms", "x", "Host, ms", "Distinct experts", "ReplaySSM"], rows)


def busy_shares(run: ServingRun) -> str:
    """Where stock vLLM's busy time goes. The categories are the indented rows."""
    rows = []
    for load in run.setup.loads:
        times = {label: row.median("stock") or 0 for label, row in rows_of(run, load).items()}
        shares = {label.strip(): time / times[BUSY] for label, time in times.items() if label.startswith(" ")}
        rows.append([f"`{load.name}`", *(f"{share:.0%}" for share in shares.values())])
    return markdown(["Load", *map(str.capitalize, shares)], rows)


def formats(runs: list[ServingRun]) -> str:
    rows = []
    for run in runs:
        figures = {load.name: rows_of(run, load) for load in run.setup.loads}
        cells = [f"{speedup(each[THROUGHPUT])} / {speedup(each[BUSY])}" for each in figures.values()]
        rows.append([run.setup.model, *cells])
    return markdown(["Model", *(f"`{name}`" for name in figures)], rows)


def methods(results: list[Result]) -> str:
    names = ["fused_moe", "FUSED_MC2", "MC2"]
    rows = [[r.case.partition(" on each")[0], *(f"{r.times[name]:.1f}" for name in names)] for r in results]
    return markdown(["Case", *names], rows)


def models(path: Path) -> str:
    rows = [
        [
            f"{row['prompts']} x 64, {row['model']}",
            *(f"{row[key]:.1f}" if row[key] else "does not fit" for key in ("first_token_ms", "per_token_ms")),
        ]
        for row in json.loads(path.read_text())["results"]
    ]
    return markdown(["Prompts and model", "First token, ms", "Per output token, ms"], rows)


def table(file: str, kind: str) -> str:
    path, *others = (DOCS / "results" / f"{name}.json" for name in file.split("+"))
    if kind == "formats":
        return formats([ServingRun.read(each) for each in (path, *others)])
    if kind == "models":
        return models(path)
    if of_a_server := {"wall": by_the_wall, "step": by_the_step, "shares": busy_shares}.get(kind):
        return of_a_server(ServingRun.read(path))
    results = Run.read(path).results
    if kind == "everything":
        return race([replace(r, case=f"{r.family}: {r.case}") for r in results], ("PyTorch", "transformers"))
    if make := {"eager": eager, "changing": changing, "methods": methods}.get(kind):
        return make(results)
    peers = ("PyTorch",) if kind == "linear" else PEERS
    return race([result for result in results if result.family == kind], peers, ("windowed",))


def with_tables(page: str) -> str:
    return re.sub(r"(<!-- (\S+): (\w+) -->\n)(?:\|.*\n)*", lambda found: found[1] + table(found[2], found[3]), page)


def gains() -> str:
    """What `tilestep explain` quotes: every stored serving run, in brief."""
    runs = map(ServingRun.read, sorted((DOCS / "results" / "serving").glob("*.json")))
    return "[\n" + ",\n".join(msgspec.json.encode(gain_of(run)).decode() for run in runs) + "\n]\n"


def gain_of(run: ServingRun) -> Gain:
    preset, layers, format = re.fullmatch(r"(\S+), (\d+) layers of random (\S+) weights", run.setup.model).groups()
    speculation, stock, loads = read_flags(run.setup.arguments)[0].speculative_config, run.sides[STOCK], []
    for load in run.setup.loads:
        ratios = [row and row.speedups for row in map(rows_of(run, load).get, (THROUGHPUT, STEP))]
        medians = [round(statistics.median(each), 2) if each else None for each in ratios]
        loads.append(LoadGain(load.name, load.concurrency, *medians))
    return Gain(
        preset=preset, format=format, layers=int(layers), card=stock.machine["device"], vllm=stock.machine["vllm"],
        drafts=speculation.num_speculative_tokens if speculation else 0, is_over_best_stock=bool(stock.variants),
        loads=loads,
    )  # fmt: skip


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
    GAINS.write_text(gains())
