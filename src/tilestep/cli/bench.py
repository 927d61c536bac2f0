"""`tilestep bench`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tilestep.cli.console import IS_RANK_ZERO, err, out, progress_bar, ready
from tilestep.cli.options import FORMAT_HELP, Backend, Device, Family, OneFamily, RankCount, chosen_format, path_option
from tilestep.cli.outputs import check_outputs, check_ranks, refuse, write_draft
from tilestep.harness.baselines import import_failures
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.moe.layer_file import Layer
from tilestep.harness.measure import parallel
from tilestep.harness.measure.bench import OURS, Changing, Result, measure
from tilestep.harness.measure.machine import Machine
from tilestep.harness.models.config import Config
from tilestep.harness.models.formats import read_formats
from tilestep.harness.models.steps import Share, totals
from tilestep.harness.results import report
from tilestep.harness.results.plot import draw, save_figure
from tilestep.harness.results.stored import Run

Row = TypeVar("Row")
# Requests, and tokens in each prompt.
_FULL_STEP, _QUICK_STEP = (40, 64), (4, 16)


def _for_model(*names: str, help: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="A whole model", show_default=False, **limits)


def bench(
    family: OneFamily = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases from each family, or a small step.")] = False,
    json: Annotated[Path | None, path_option(help="Also store the results in this file.")] = None,
    plot: Annotated[Path | None, path_option(help="Also draw them in this .png, .svg or .pdf file.")] = None,
    stored: Annotated[Path | None, path_option("--from", help="Show a --json file, and time nothing.")] = None,
    layer: Annotated[Path | None, path_option(help="Time a layer from `compare --save-layer`.")] = None,
    match: Annotated[str, typer.Option(help="Only the cases whose name contains this.")] = "",
    ranks: RankCount = None,
    model: Annotated[str | None, _for_model(help="A config.json, its folder, a preset or a hub name.")] = None,
    tp: Annotated[int | None, _for_model(help="The tensor-parallel size.", min=1)] = None,
    ep: Annotated[int | None, _for_model(help="The expert-parallel size.", min=1)] = None,
    requests: Annotated[int | None, _for_model(help="In a step: 40, or 4 on a CPU.", min=1, max=4096)] = None,
    prompt_tokens: Annotated[int | None, _for_model(help="In each prompt: 64, or 16 on a CPU.", min=1)] = None,
    floats: Annotated[bool, _for_model("--float", help="The same as --format float.")] = False,
    format: Annotated[str | None, _for_model(help=f"{FORMAT_HELP} The default is the config's, or int8.")] = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Check each case, then time it beside its limit, plain PyTorch and the installed peers. Exits 1 on a mismatch."""
    if model is None:
        refuse(
            "needs --model", tp=tp, ep=ep, requests=requests, prompt_tokens=prompt_tokens, float=floats, format=format
        )
    else:
        refuse("does not go with --model", layer=layer, ranks=ranks, match=match)
        if family is not None:
            raise ValueError(f"--model totals all the families; leave out `{family.value}`")
    if stored is not None:
        others = {"json": json, "model": model, "device": device, "backend": backend}
        refuse("does not go with --from, which times nothing", quick=quick, layer=layer, ranks=ranks, **others)
    if layer is not None and (ranks or family not in (None, "moe")):
        raise ValueError("--layer holds a MoE layer; use it with `tilestep bench moe`, without --ranks")
    draft = check_outputs(json, plot, [path for path in (stored, layer) if path], Run.read, "bench")

    if stored is not None:
        run = Run.read(stored)
        run = replace(run, results=_chosen([(row.family, row.case, row) for row in run.results], family, match))
        out.print(run.card)
    elif model is not None:
        config = Config.find(model)
        share = Share.of(config, tp or 1, ep or 1)
        key = chosen_format(format, floats) or (read_formats(config) if share.experts else None) or "int8"
        machine = ready(device, backend)
        usual = _FULL_STEP if machine.device.type == "cuda" and not quick else _QUICK_STEP
        run = _time_model(share, requests or usual[0], prompt_tokens or usual[1], key, machine, draft)
    else:
        machine = ready(device, backend)
        check_ranks(ranks, family)
        cases = _cases(machine.device.type == "cuda", quick, layer, ranks)
        if machine.backend == "ascend" and layer is None:
            cases = [case for case in cases if getattr(case, "runs_on_ascend", True)]
        cases = _chosen([(case.family, case.label, case) for case in cases], family, match)
        run = _time(cases, ranks, machine, draft)
    _show(run)  # The table comes first, since the disk may be full.
    if json is not None and IS_RANK_ZERO:
        report.write_results(json, machine, run.results)
        if draft is not None and draft != json:
            draft.unlink(missing_ok=True)
    wrong = any(OURS in result.failures for result in run.results)
    if plot is not None and IS_RANK_ZERO and not wrong:  # A picture has no place for the cases that failed.
        save_figure(plot, draw(run))
        out.print(f"drew {plot}")
    raise typer.Exit(1 if wrong else 0)


def _cases(on_gpu: bool, quick: bool, layer: Path | None, ranks: int | None) -> list[Any]:
    if ranks is not None:
        return parallel.bench_cases(ranks, on_gpu, quick)
    if layer is not None:
        return Layer.read(layer).cases(quick)
    cases: list[Any] = []
    for each in FAMILIES.values():
        cases += each.benchmarks(on_gpu, quick)
        if on_gpu and not quick:  # On a CPU the host does the arithmetic too.
            cases += map(Changing, each.changing)
    return cases


def _chosen(rows: Sequence[tuple[str, str, Row]], family: Family | None, match: str) -> list[Row]:
    """Select rows by family and by `--match`. Each of `rows` is a family, a case's name and the row itself."""
    if not (rows := [row for row in rows if family in (None, row[0])]) and family is not None:
        raise ValueError(f"there is no {family.value} case")
    if not (chosen := [row for _, name, row in rows if match.lower() in name.lower()]):
        raise ValueError(f"no case's name contains {match!r}")
    return chosen


def _time(cases: Sequence[Any], ranks: int | None, machine: Machine, draft: Path | None) -> Run:
    results: list[Result] = []
    with parallel.on_ranks(ranks, machine) as run, progress_bar(len(cases)) as show:
        for case in cases:
            show(case.label)
            job = (parallel.bench_job, case, machine) if ranks else (measure, case, machine.device, machine.backend)
            results.append(run(*job)[0])
            write_draft(draft, lambda path: report.write_results(path, machine, results, complete=False))
            show(advance=1)
    return Run(machine.describe()["device"], results)


def _time_model(
    share: Share, requests: int, length: int, format: str | dict[str, int], machine: Machine, draft: Path | None
) -> Run:
    share.check_room(machine.device)
    parts = share.parts(requests, length, format)
    out.print(f"One rank of {share.source}", *share.describe(), sep="\n  ")
    run = _time([part.case for part in parts], None, machine, draft)
    if not any("vLLM" in result.times for result in run.results):
        out.print("vLLM was not timed: that needs a GPU, and vLLM installed")
    run.results.extend(totals(parts, run.results))
    return run


def _show(run: Run) -> None:
    for table in report.tables(run.results, run.on_gpu):
        out.print(table)
    if not run.complete:
        err.print("this run is incomplete: it was stopped before its end", style="yellow")
    for package, reason in import_failures.items():
        err.print(f"{package} is installed but does not import: {reason}")
    for result in run.results:
        for name, reason in result.failures.items():
            err.print(f"{name} failed on {result.case}: {reason}", style="red")
