"""`tilestep bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tilestep._core.files import check_writable
from tilestep.cli.console import SPEAKS, err, out, progress_bar, ready, step
from tilestep.cli.options import Backend, Device, Family, OneFamily, RankCount
from tilestep.cli.runner import runner
from tilestep.harness import bench as benchmarking
from tilestep.harness import parallel, report
from tilestep.harness.cases.benchmarks import benchmark_cases
from tilestep.harness.layer_file import Layer
from tilestep.harness.rivals.base import import_failures


def bench(
    family: OneFamily = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases from each family.")] = False,
    json: Annotated[Path | None, typer.Option(help="Also store the results in this file.")] = None,
    layer: Annotated[Path | None, typer.Option(help="Time a layer from `compare --save-layer`.")] = None,
    match: Annotated[str, typer.Option(help="Only the cases whose name contains this.")] = "",
    ranks: RankCount = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Check each case, then time it beside its limit, plain PyTorch and the installed peers. Exits 1 on a mismatch."""
    if layer is not None and (ranks or family not in (None, Family.moe)):
        raise ValueError("--layer holds a MoE layer; use it with `tilestep bench moe`, without --ranks")
    if json is not None:
        check_writable(json)
    machine = ready(device, backend)
    on_gpu = machine.device.type == "cuda"
    cases: list[Any] = benchmark_cases(on_gpu, quick) if layer is None else Layer.read(layer).cases(quick)
    cases = [case for case in cases if family in (None, case.family)]
    if ranks is not None:
        cases = parallel.bench_cases(ranks, on_gpu, quick)
    cases = [case for case in cases if match.lower() in case.label.lower()]
    if not cases:
        raise ValueError(f"no case's name contains {match!r}")
    results = []
    with runner(ranks, family, machine) as run, progress_bar(len(cases)) as progress:
        for case in cases:
            step(progress, case.label)
            job = (
                (parallel.bench_job, case, machine)
                if ranks
                else (benchmarking.measure, case, machine.device, machine.backend)
            )
            results.append(run(*job)[0])
            if json is not None and SPEAKS:
                report.write_results(json, machine, results)  # An interrupted run keeps what it has measured.
            step(progress, advance=1)
    for table in report.tables(results, on_gpu):
        out.print(table)
    for package, reason in import_failures.items():
        err.print(f"{package} is installed but does not import: {reason}")
    for result in results:
        for name, reason in result.failures.items():
            err.print(f"{name} failed on {result.case}: {reason}", style="red")
    raise typer.Exit(1 if any(benchmarking.OURS in result.failures for result in results) else 0)
