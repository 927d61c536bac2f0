"""Running a command's jobs in this process, or on several ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilestep.cli.options import Family
from tilestep.harness.measure import parallel
from tilestep.harness.measure.machine import Machine


@contextmanager
def runner(ranks: int | None, family: Family | None, machine: Machine) -> Iterator[Callable[..., list[Any]]]:
    """Yield a function that runs a job here, or on every rank, and lists the results."""
    if ranks is None:
        yield lambda job, *arguments: [job(*arguments)]
        return
    if family not in (None, "moe"):
        raise ValueError("--ranks is for the MoE; use it with `moe` or with no family")
    with parallel.on_ranks(ranks, machine) as run:
        yield run
