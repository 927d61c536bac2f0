"""The command line: parse, call the harness, print."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tilestep._core.checks import check_int, dtype_name
from tilestep._core.files import check_writable
from tilestep._core.tuned import active_table
from tilestep._core.version import __version__
from tilestep.harness import bench as benchmarking
from tilestep.harness import compare as comparing
from tilestep.harness import parallel, report, searches
from tilestep.harness import tune as tuning
from tilestep.harness.cases.base import Case, Mismatch
from tilestep.harness.cases.benchmarks import MOE_SHAPES, benchmark_cases
from tilestep.harness.cases.correctness import CASES
from tilestep.harness.cases.moe import MoeCase
from tilestep.harness.cases.parallel import parallel_cases
from tilestep.harness.extras import import_extra
from tilestep.harness.layer_file import Layer
from tilestep.harness.machine import Machine
from tilestep.harness.rivals.base import import_failures
from tilestep.harness.worker import Worker

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
# Under torchrun every rank runs the command, and the first speaks for all.
_SPEAKS = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
out = Console(markup=False, highlight=False, quiet=not _SPEAKS, width=None if sys.stdout.isatty() else 140)
err = Console(markup=False, highlight=False, stderr=True, soft_wrap=True)


class Family(str, Enum):
    conv = "conv"
    slots = "slots"
    moe = "moe"


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


OneFamily = Annotated[Family | None, typer.Argument(help="One operator family. The default is all three.")]
Device = Annotated[str | None, typer.Option(help="A torch device, such as cuda:1. The default is the best present.")]
Backend = Annotated[str | None, typer.Option(help="torch or triton. The default follows the device.")]
RankCount = Annotated[
    int | None, typer.Option(min=1, help="Expert parallelism over this many ranks: our own, or torchrun's.")
]
_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = MOE_SHAPES["Qwen3-Next"]


def main() -> None:
    try:
        app(prog_name="tilestep")
    except (ValueError, torch.OutOfMemoryError) as error:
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


@contextmanager
def _progress(total: int) -> Iterator[Progress]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=err, transient=True, disable=not (err.is_terminal and _SPEAKS)) as progress:
        progress.add_task("", total=total)
        yield progress


def _step(progress: Progress, description: str | None = None, advance: int = 0) -> None:
    progress.update(progress.task_ids[0], description=description, advance=advance)


def _ready(device: str | None, backend: str | None) -> Machine:
    """The machine, once its back end and any tuned table are known to be usable."""
    machine = Machine.find(device, backend)
    if machine.target is not None:
        active_table()
    out.print(f'{machine.name}, "{machine.backend}" back end')
    return machine


@app.command()
def info(device: Device = None, backend: Backend = None) -> None:
    """Say which device and back end are in use, and why."""
    machine = Machine.find(device, backend)
    for name, value in {**machine.describe(), "why": machine.reason}.items():
        out.print(f"{name + ':':10}{value}")
    if target := machine.target:
        table = active_table()
        tuned = sum(key.card == target.name for key in table.entries)
        out.print(f"{'tiles:':10}" + (f"{tuned} for this card from {table.source}" if table.entries else "built in"))


@contextmanager
def _runner(ranks: int | None, family: Family | None, machine: Machine) -> Iterator[Callable[..., list[Any]]]:
    """Runs a job here, or on every rank, and lists the results."""
    if ranks is None:
        yield lambda job, *arguments: [job(*arguments)]
        return
    if family not in (None, Family.moe):
        raise ValueError("--ranks is for the MoE; use it with `moe` or with no family")
    with parallel.on_ranks(ranks, machine) as run:
        yield run


def _mismatch(case: Case, machine: Machine) -> str:
    try:
        case.verify(machine.device, machine.backend)
    except Mismatch as error:
        return str(error)
    return ""


@app.command()
def check(family: OneFamily = None, ranks: RankCount = None, device: Device = None, backend: Backend = None) -> None:
    """Run the correctness cases against the oracle. Exits 1 on a mismatch."""
    machine = _ready(device, backend)
    jobs: dict[str, tuple[Any, ...]]
    if ranks is None:
        jobs = {f"{case.family}: {case.label}": (_mismatch, case) for case in CASES if family in (None, case.family)}
    else:
        jobs = {f"{how.name}: {case.label}": (parallel.check_job, case, how) for case, how in parallel_cases(ranks)}
    outcomes = []
    with _runner(ranks, family, machine) as run, _progress(len(jobs)) as progress:
        for name, job in jobs.items():
            _step(progress, name)
            problems = run(*job, machine)
            if None in problems:
                err.print(f"skipped {name}: these ranks have no peer memory")
            else:
                outcomes.append(not any(problems))
            for problem in filter(None, problems):
                err.print(f"MISMATCH {name}: {problem}", style="red")
            _step(progress, advance=1)
    out.print(f"{sum(outcomes)} of {len(outcomes)} cases match the oracle")
    raise typer.Exit(0 if all(outcomes) else 1)


@app.command()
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
    machine = _ready(device, backend)
    on_gpu = machine.device.type == "cuda"
    cases: list[Any] = benchmark_cases(on_gpu, quick) if layer is None else Layer.read(layer).cases(quick)
    cases = [case for case in cases if family in (None, case.family)]
    if ranks is not None:
        cases = parallel.bench_cases(ranks, on_gpu, quick)
    cases = [case for case in cases if match.lower() in case.label.lower()]
    if not cases:
        raise ValueError(f"no case's name contains {match!r}")
    results = []
    with _runner(ranks, family, machine) as run, _progress(len(cases)) as progress:
        for case in cases:
            _step(progress, case.label)
            job = (
                (parallel.bench_job, case, machine)
                if ranks
                else (benchmarking.measure, case, machine.device, machine.backend)
            )
            results.append(run(*job)[0])
            if json is not None and _SPEAKS:
                report.write_results(json, machine, results)  # An interrupted run keeps what it has measured.
            _step(progress, advance=1)
    for table in report.tables(results, on_gpu):
        out.print(table)
    for package, reason in import_failures.items():
        err.print(f"{package} is installed but does not import: {reason}")
    for result in results:
        for name, reason in result.failures.items():
            err.print(f"{name} failed on {result.case}: {reason}", style="red")
    raise typer.Exit(1 if any(benchmarking.OURS in result.failures for result in results) else 0)


@app.command()
def compare(
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its folder.")],
    text: Annotated[Path | None, typer.Option(help="The text to score. The default is a built-in sample.")] = None,
    prompt: Annotated[str, typer.Option(help="What to generate from.")] = "Why does the sea have tides?",
    new_tokens: Annotated[int, typer.Option(min=2, help="How many tokens to generate.")] = 48,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to score.")] = 4096,
    save_layer: Annotated[Path | None, typer.Option(help="Store the middle layer, for `bench moe --layer`.")] = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Run a model with its own experts and with our W8A8 ones: text, perplexity, memory and speed."""
    content = comparing.read_text(text)
    if save_layer is not None:
        check_writable(save_layer)
        import_extra("safetensors")
    machine = _ready(device, backend)
    with _progress(4) as progress:
        _step(progress, advance=-1)
        result = comparing.compare(
            model, content, prompt, new_tokens, max_tokens, machine, lambda stage: _step(progress, stage, 1)
        )
    both = {f"stock ({dtype_name(result.dtype)})": result.stock, "tilestep (W8A8)": result.ours}
    for name, scores in both.items():
        out.print(f"\n{name}:", style="bold")
        out.print(scores.generated.strip())
    table = Table("", *both, box=box.SIMPLE_HEAD)
    change = f" ({result.ours.perplexity / result.stock.perplexity - 1:+.1%})"
    tokens = len(result.stock.predictions)
    table.add_row(
        f"perplexity on {tokens} tokens", f"{result.stock.perplexity:.3f}", f"{result.ours.perplexity:.3f}{change}"
    )
    table.add_row("top-1 agreement", "", f"{result.agreement:.1%}")
    table.add_row("weights, MB", *(f"{scores.weight_bytes / 1e6:.0f}" for scores in both.values()))
    table.add_row("prefill, tokens/s", *(f"{scores.scored_per_second:.1f}" for scores in both.values()))
    table.add_row("decode, tokens/s", *(f"{scores.generated_per_second:.1f}" for scores in both.values()))
    out.print(table)
    out.print(f"{len(result.patch.replaced)} layers replaced; they served {result.patch.calls['moe']} calls")
    for name, reason in result.patch.declined.items():
        out.print(f"left as it was: {name}, since {reason}")
    if save_layer is not None:
        result.layer.write(save_layer)
        out.print(f"saved {result.layer.name} to {save_layer}")


@app.command()
def tune(
    family: OneFamily = None,
    output: Annotated[Path, typer.Option(help="The table to write, or to add to.")] = Path("tilestep-tuned.json"),
    dtype: Annotated[Dtype, typer.Option(help="The activations' dtype.")] = Dtype.bfloat16,
    dim: Annotated[int, typer.Option(min=1, help="Conv channels.")] = 8192,
    width: Annotated[int, typer.Option(min=1, max=8, help="Conv width.")] = 4,
    hidden: Annotated[int, typer.Option(min=1, help="MoE hidden size.")] = _HIDDEN,
    intermediate: Annotated[int, typer.Option(min=1, help="An expert's intermediate size.")] = _INTERMEDIATE,
    experts: Annotated[int, typer.Option(min=1, help="Experts in the layer, on all ranks.")] = _EXPERTS,
    ep: Annotated[int, typer.Option(min=1, help="Ranks that the experts are divided among.")] = 1,
    top_k: Annotated[int, typer.Option(min=1, max=32, help="Routes per token.")] = _TOP_K,
    int8: Annotated[bool, typer.Option("--int8/--float", help="The experts' weights.")] = True,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="A MoE batch size. Repeat it for more.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a candidate may take.")] = 60,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Search for the fastest tiles on this card. The shapes default to Qwen3-Next's."""
    check_writable(output)
    tuning.existing(output)
    check_int("--top-k", top_k, 1, experts)
    if experts % ep:
        raise ValueError(f"--ep is {ep}; expected a divisor of --experts, which is {experts}")
    machine = _ready(device, backend)
    if (target := machine.target) is None:
        raise ValueError(f'there is nothing to tune: the "torch" back end has no tiles ({machine.reason})')
    layer = MoeCase("", 0, hidden, intermediate, experts // ep, top_k, getattr(torch, dtype.value), int8, ranks=ep)
    everything = [
        *searches.conv_searches(dim, width, layer.dtype, target),
        *searches.slot_searches(target),
        *searches.moe_searches(layer, tokens or [1, 4, 16, 64, 256, 4096], target),
    ]
    wanted = [search for search in everything if family in (None, search.case.family)]
    total = sum(1 + sum(map(len, search.rounds)) for search in wanted)
    with Worker(tuning.time_candidate, timeout) as worker, _progress(total) as progress:
        for search in wanted:
            _step(progress, search.case.label)
            outcome = tuning.run_search(search, machine, worker, lambda: _step(progress, advance=1))
            tuning.store(output, search.key, outcome.tiles)
            before, after = map(report.format_time, (outcome.before, outcome.after))
            out.print(f"{search.case.label}: {before} -> {after} us")
            for reason in outcome.rejected:
                err.print(f"  rejected {reason.splitlines()[0]}")
    out.print(f"wrote {output}; use it with TILESTEP_TUNED={output} or tilestep.load_tuned")
