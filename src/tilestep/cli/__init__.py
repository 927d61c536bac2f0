"""The command line: parse, call the harness, print. Each command has a file."""

import io
import sys
from typing import Annotated

import torch
import typer

from tilestep._core.version import __version__
from tilestep.cli import bench, check, compare, counts, explain, info, serve_bench, tune
from tilestep.cli.console import err, out

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_COMMANDS = (
    info.info, explain.explain, counts.counts, check.check, bench.bench, serve_bench.serve_bench, compare.compare,
    tune.tune,
)  # fmt: skip
for _command in _COMMANDS:
    app.command()(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page lacks much of what a model or a file may say.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tilestep")
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        err.print(f"error: {error}", style="red")
        sys.exit(2)


def _show_version(asked: bool) -> None:
    if asked:
        out.print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Triton kernels for the serving step of hybrid mixture-of-experts LLMs."""
