"""`tilestep counts`."""

import json as json_module
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from tilestep.cli.console import out
from tilestep.integrations.common.counts_socket import read_published


def counts(json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False) -> None:
    """Show what the plugin has served and handed back, in each of your running workers of vLLM or SGLang."""
    if not (workers := read_published()):
        raise ValueError(
            "no worker with the plugin is running; run this as the server's user, on its machine or in its "
            "container, and with its TMPDIR"
        )
    if json:
        typer.echo(json_module.dumps(workers, indent=1))
        return
    for worker in workers:
        table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
        for title in ("", "served", "handed back", "why"):
            table.add_column(title, justify="left" if title in ("", "why") else "right", overflow="fold")
        for name, count in worker["counts"].items():
            table.add_row(name, f"{count['served']:,}", f"{count['declined']:,}", "\n".join(count["reasons"]))
        out.print(f"{worker['worker']} (process {worker['pid']})", table, sep="\n")
