"""`tilestep serve-bench`."""

import time
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilestep.cli.console import err, out, progress_bar
from tilestep.cli.options import Engine, path_option
from tilestep.cli.outputs import check_outputs, refuse, write_draft
from tilestep.harness.results import serving_report
from tilestep.harness.results.plot import save_figure
from tilestep.harness.results.serving_file import SIDES, ServingRun, Setup
from tilestep.harness.results.serving_plot import draw_serving
from tilestep.harness.serving.flags import DRAFT_HEADS, Speculation, shared_flags, speculates
from tilestep.harness.serving.loads import LOADS, Load, default_loads
from tilestep.harness.serving.model import FORMATS, Model
from tilestep.harness.serving.run import Job, run_sides
from tilestep.harness.serving.sglang import flags as sglang_flags
from tilestep.harness.serving.sglang.job import SglangJob

_REPEATS = 3


class SideName(str, Enum):
    stock = "stock"
    plugin = "plugin"


def serve_bench(
    model: Annotated[
        str | None,
        typer.Argument(help="A checkpoint's folder or hub name; or, for random weights, a config or preset."),
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help="After `--`: the flags of both servers.")] = None,
    engine: Annotated[Engine | None, typer.Option(help="The engine that serves it. The default is vllm.")] = None,
    load: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(LOADS)}, or AT_ONCE:IN:OUT, and perhaps :PROMPTS. May be repeated."),
    ] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help=f"Of each load. The default is {_REPEATS}.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep this many layers of a random model.")] = None,
    format: Annotated[str | None, typer.Option(help=f"A random model's weights: {', '.join(FORMATS)}.")] = None,
    rank_of: Annotated[
        int | None, typer.Option(min=1, help="Keep one rank's share of a random model that this many ranks split.")
    ] = None,
    drafts: Annotated[int | None, typer.Option(min=1, help="Let both sides speculate, with this many by MTP.")] = None,
    acceptance_length: Annotated[
        float | None, typer.Option(help="Dictate the tokens that a round gives. Random weights keep 2 drafts in 3.")
    ] = None,
    draft_head: Annotated[
        str | None, typer.Option(help=f"The drafter's head: {', '.join(DRAFT_HEADS)}. On a GPU the default is fp8.")
    ] = None,
    same_flags: Annotated[
        bool, typer.Option("--same-flags", help="Add no flag for speed, and do not look for stock's best.")
    ] = False,
    side: Annotated[SideName | None, typer.Option(help="Run one side only. --from merges the two files.")] = None,
    together: Annotated[bool, typer.Option("--together", help="Keep both servers up, and let them alternate.")] = False,
    json: Annotated[Path | None, path_option(help="Also store the results in this file.")] = None,
    plot: Annotated[Path | None, path_option(help="Also draw them in this .png, .svg or .pdf file.")] = None,
    stored: Annotated[list[Path] | None, path_option("--from", help="Show a --json file, or merge two.")] = None,
    logs: Annotated[Path | None, path_option(help="Keep the servers' logs in this folder.")] = None,
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds for a start, or for one repeat.")] = 1800,
) -> None:
    """Time a real server with the plugin, and stock at its best. Exits 1 if their log probabilities disagree."""
    draft = check_outputs(json, plot, stored or (), ServingRun.read, "serve-bench")
    drafting = {"acceptance_length": acceptance_length, "draft_head": draft_head}
    if stored:
        if model is not None:
            raise ValueError(
                f"--from starts no server, so it takes no model such as {model}; give --from for each file"
            )
        why = "does not go with --from, which starts no server"
        refuse(why, engine=engine, load=load, repeats=repeats, layers=layers, format=format, logs=logs)
        refuse(why, side=side, together=together, drafts=drafts, same_flags=same_flags, rank_of=rank_of, **drafting)
        run = ServingRun.merged(stored)
    elif model is None or model.startswith("-"):
        raise ValueError("name a model, such as qwen3.5-35b, or a stored run with --from")
    else:
        engine = engine or Engine.vllm
        if arguments and not arguments[0].startswith("-"):
            raise ValueError(
                f"{arguments[0]!r} is no option of `{engine.value} serve`; name one model, and a load with --load"
            )
        if logs is not None and logs.exists() and not logs.is_dir():
            raise ValueError(f"--logs is {logs}, which is a file; expected a folder")
        if side is not None:
            refuse("needs both sides, so it does not go with --side", together=together, plot=plot)
        if drafts is None:
            refuse("needs --drafts", **drafting)
        found = Model.find(model, layers, format, rank_of)
        speculation = None if drafts is None else Speculation(drafts, acceptance_length, draft_head)
        tuned = not same_flags and torch.cuda.is_available()
        if engine is Engine.sglang:
            flags = sglang_flags.shared_flags(arguments or [], speculation, found.config is not None)
            job, has_drafts = SglangJob, sglang_flags.speculates(flags)
        else:
            flags = shared_flags(arguments or [], speculation, found.config is not None, tuned)
            job, has_drafts = Job, speculates(flags)  # type: ignore[assignment]
        loads = list(dict.fromkeys(map(Load.parse, load))) if load else default_loads(has_drafts)
        setup = Setup(found.describe(), flags, loads, repeats or _REPEATS, together)
        run = _time(job(found, setup, flags, SIDES if side is None else (side.value,), tuned, logs, timeout), draft)
    # The table comes first, since the disk may be full.
    out.print(serving_report.heading(run), serving_report.table(run), *serving_report.notes(run), sep="\n")
    if json is not None:
        run.write(json)
        if draft is not None and draft != json and not stored:
            draft.unlink(missing_ok=True)
    if run.verdict and run.verdict.kind == "disagree":
        raise typer.Exit(1)
    if plot is not None:
        save_figure(plot, draw_serving(run))
        out.print(f"drew {plot}")


def _time(job: Job, draft: Path | None) -> ServingRun:
    with progress_bar(job.count_steps()) as show:
        start = time.monotonic()

        def begin(description: str) -> None:
            show(description, advance=1)
            if not err.is_terminal:  # A run takes minutes, so a log shows its steps too.
                err.print(f"{time.monotonic() - start:4.0f} s  {description}")

        return run_sides(job, begin, lambda run: write_draft(draft, run.write))
