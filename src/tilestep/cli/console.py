"""What the commands print on, and how they show progress."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilestep._runtime.tuned import active_table
from tilestep.harness.measure.machine import Machine

# Under torchrun every rank runs the command, and only rank 0 prints.
IS_RANK_ZERO = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
# A name that the user chose, such as "16:100:64" or "[bold]", is only text.
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
out = Console(**_PLAIN, quiet=not IS_RANK_ZERO, width=None if sys.stdout.isatty() else 140)
err = Console(**_PLAIN, stderr=True, soft_wrap=True)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[..., None]]:
    """Yield a function that updates the bar. It takes a `description`, and how many steps to `advance`."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=err, transient=True, disable=not (err.is_terminal and IS_RANK_ZERO)) as progress:
        task = progress.add_task("", total=total)
        yield lambda description=None, advance=0: progress.update(task, description=description, advance=advance)


def ready(device: str | None, backend: str | None) -> Machine:
    """The machine, once its back end and any tuned table are known to be usable."""
    machine = Machine.find(device, backend)
    if machine.target is not None:
        active_table()
    out.print(f'{machine.name}, "{machine.backend}" back end')
    return machine
