"""The files that `--json` and `--plot` name, and the options that exclude each other."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tilestep._core.files import FileError, check_replaceable
from tilestep.cli.console import IS_RANK_ZERO
from tilestep.harness.results.plot import check_destination


def refuse(why: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"--{name.replace('_', '-')} {why}")


def check_ranks(ranks: int | None, family: str | None) -> None:
    if ranks is not None and family not in (None, "moe"):
        raise ValueError("--ranks is for the MoE; use it with `moe` or with no family")


def check_outputs(
    json: Path | None, plot: Path | None, sources: Sequence[Path], read: Callable[[Path], object], command: str
) -> Path | None:
    """Returns where results go as they come, so that an interrupted run keeps them. An earlier run stays to the end.

    `read` takes the kind of file that `command` writes, and that `json` may replace.
    """
    if json is not None:
        check_replaceable(json, f"a stored benchmark from `{command}`", read)
    if plot is not None:
        check_destination(plot)
        if json is not None and json.resolve() == plot.resolve():
            raise ValueError(f"--json and --plot are both {json}; expected two files")
        if plot.exists() and any(source.exists() and plot.samefile(source) for source in sources):
            raise ValueError(f"--plot is {plot}, which is also the input; expected two files")
    if json is None or not json.exists():
        return json
    draft = json.with_name(f"{json.name}.partial")
    check_replaceable(draft, f"a stored benchmark from `{command}`", read)
    return draft


def write_draft(draft: Path | None, write: Callable[[Path], None]) -> None:
    if draft is not None and IS_RANK_ZERO:
        with suppress(FileError):  # The run goes on, and the last attempt to store it reports the fault.
            write(draft)
