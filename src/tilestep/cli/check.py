"""`tilestep check`."""

from typing import Any

import typer

from tilestep.cli.console import err, out, progress_bar, ready
from tilestep.cli.options import Backend, Device, OneFamily, RankCount
from tilestep.cli.runner import runner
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


def _is_served(name: str, case: Case, machine: Machine) -> bool:
    if machine.backend == "ascend" and not case.runs_on_ascend:
        err.print(f'skipped {name}: the "ascend" back end does not serve it')
        return False
    return True


def check(family: OneFamily = None, ranks: RankCount = None, device: Device = None, backend: Backend = None) -> None:
    """Run the correctness cases against the oracle. Exits 1 on a mismatch."""
    machine = ready(device, backend)
    jobs: dict[str, tuple[Any, ...]]
    if ranks is None:
        cases = {f"{case.family}: {case.label}": case for case in CHECKS if family in (None, case.family)}
        jobs = {name: (_mismatch, case) for name, case in cases.items() if _is_served(name, case, machine)}
    else:
        pairs = {f"{how.name}: {case.label}": (case, how) for case, how in parallel_cases(ranks)}
        jobs = {
            name: (parallel.check_job, case, how)
            for name, (case, how) in pairs.items()
            if _is_served(name, case.layer, machine)
        }
    outcomes = []
    with runner(ranks, family, machine) as run, progress_bar(len(jobs)) as show:
        for name, job in jobs.items():
            show(name)
            problems = run(*job, machine)
            if None in problems:
                err.print(f"skipped {name}: these ranks have no peer memory")
            else:
                outcomes.append(not any(problems))
            for problem in filter(None, problems):
                err.print(f"MISMATCH {name}: {problem}", style="red")
            show(advance=1)
    out.print(f"{sum(outcomes)} of {len(outcomes)} cases match the oracle")
    raise typer.Exit(0 if all(outcomes) else 1)
