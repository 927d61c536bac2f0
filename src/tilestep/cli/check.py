"""`tilestep check`."""

from collections.abc import Callable
from functools import partial

import typer

from tilestep.cli.console import err, out, progress_bar, ready
from tilestep.cli.options import Backend, Device, OneFamily, RankCount
from tilestep.cli.outputs import check_ranks
from tilestep.harness.cases import Case, Mismatch
from tilestep.harness.families import CHECKS
from tilestep.harness.families.moe.parallel import parallel_cases
from tilestep.harness.measure import parallel
from tilestep.harness.measure.machine import Machine


def _mismatch(case: Case, machine: Machine) -> str:
    try:
        case.verify(machine.device, machine.backend)
    except Mismatch as error:
        return str(error)
    return ""


def _jobs(family: str | None, ranks: int | None) -> list[tuple[str, Case, Callable[[Machine], str | None]]]:
    """Each check's name, its case, and the job that says what is wrong."""
    if ranks is None:
        cases = [case for case in CHECKS if family in (None, case.family)]
        return [(f"{case.family}: {case.label}", case, partial(_mismatch, case)) for case in cases]
    pairs = parallel_cases(ranks)
    return [(f"{how.name}: {case.label}", case.layer, partial(parallel.check_job, case, how)) for case, how in pairs]


def check(family: OneFamily = None, ranks: RankCount = None, device: Device = None, backend: Backend = None) -> None:
    """Run the correctness cases against the oracle. Exits 1 on a mismatch."""
    machine = ready(device, backend)
    check_ranks(ranks, family)
    jobs, outcomes = _jobs(family, ranks), []
    with parallel.on_ranks(ranks, machine) as run, progress_bar(len(jobs)) as show:
        for name, case, job in jobs:
            show(name)
            if machine.backend == "ascend" and not case.runs_on_ascend:
                err.print(f'skipped {name}: the "ascend" back end does not serve it')
            elif None in (problems := run(job, machine)):
                err.print(f"skipped {name}: these ranks have no peer memory")
            else:
                outcomes.append(not any(problems))
                for problem in filter(None, problems):
                    err.print(f"MISMATCH {name}: {problem}", style="red")
            show(advance=1)
    out.print(f"{sum(outcomes)} of {len(outcomes)} cases match the oracle")
    raise typer.Exit(0 if all(outcomes) else 1)
