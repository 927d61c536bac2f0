"""`tilestep tune`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilestep._core.checks import check_int
from tilestep._core.files import check_writable
from tilestep.cli.console import err, out, progress_bar, ready
from tilestep.cli.options import FORMAT_HELP, Backend, Device, OneFamily, chosen_format, path_option
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import TuneSizes
from tilestep.harness.families.delta.tables import QWEN
from tilestep.harness.families.moe.tables import MOE_SHAPES
from tilestep.harness.measure import tune as tuning
from tilestep.harness.measure.processes import Worker
from tilestep.harness.results import report
from tilestep.recurrent.gated_delta.heads import MAX_HEAD_DIM

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = MOE_SHAPES["Qwen3-Next"]
_K_HEADS, _V_HEADS, _K, _V = QWEN


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def tune(
    family: OneFamily = None,
    output: Annotated[Path, path_option(help="The table to write, or to add to.")] = Path("tilestep-tuned.json"),
    dtype: Annotated[Dtype, typer.Option(help="The activations' dtype.")] = Dtype.bfloat16,
    dim: Annotated[int, typer.Option(min=1, help="Conv channels.")] = 8192,
    width: Annotated[int, typer.Option(min=1, max=8, help="Conv width.")] = 4,
    k_heads: Annotated[int, typer.Option(min=1, help="The delta rule's key heads, on one rank.")] = _K_HEADS,
    v_heads: Annotated[int, typer.Option(min=1, help="Its value heads, on one rank.")] = _V_HEADS,
    head_k_dim: Annotated[int, typer.Option(min=1, max=MAX_HEAD_DIM, help="The size of a key head.")] = _K,
    head_v_dim: Annotated[int, typer.Option(min=1, max=MAX_HEAD_DIM, help="The size of a value head.")] = _V,
    hidden: Annotated[int, typer.Option(min=1, help="MoE hidden size.")] = _HIDDEN,
    intermediate: Annotated[int, typer.Option(min=1, help="An expert's intermediate size.")] = _INTERMEDIATE,
    experts: Annotated[int, typer.Option(min=1, help="Experts in the layer, on all ranks.")] = _EXPERTS,
    ep: Annotated[int, typer.Option(min=1, help="Ranks that the experts are divided among.")] = 1,
    top_k: Annotated[int, typer.Option(min=1, max=32, help="Routes per token.")] = _TOP_K,
    int8: Annotated[bool, typer.Option("--int8/--float", help="The same as --format int8 or float.")] = True,
    format: Annotated[str | None, typer.Option(help=FORMAT_HELP)] = None,
    group_size: Annotated[int, typer.Option(help="The inputs that share a scale, in int4.")] = 128,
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
    if v_heads % k_heads:
        raise ValueError(f"--v-heads is {v_heads}; expected a multiple of --k-heads, which is {k_heads}")
    key = chosen_format(format, not int8, group_size=group_size) or "int8"
    machine = ready(device, backend)
    if (target := machine.target) is None:
        raise ValueError(f'there is nothing to tune: the "torch" back end has no tiles ({machine.reason})')
    if target.ascend:
        raise ValueError('there is nothing to tune: the "ascend" back end derives its tiles from on-chip memory')
    sizes = TuneSizes(
        dtype=getattr(torch, dtype.value), dim=dim, width=width, hidden=hidden, intermediate=intermediate,
        experts=experts, ep=ep, top_k=top_k, format=key, tokens=tokens or [1, 4, 16, 64, 256, 4096],
        heads=(k_heads, v_heads, head_k_dim, head_v_dim),
    )  # fmt: skip
    wanted = [
        search for name, each in FAMILIES.items() if family in (None, name) for search in each.searches(sizes, target)
    ]
    total = sum(1 + sum(map(len, search.rounds)) for search in wanted)
    with Worker(tuning.time_candidate, timeout) as worker, progress_bar(total) as show:
        for search in wanted:
            show(search.case.label)
            outcome = tuning.run_search(search, machine, worker, lambda: show(advance=1))
            tuning.store(output, search.key, outcome.tiles)
            before, after = map(report.format_time, (outcome.before, outcome.after))
            out.print(f"{search.case.label}: {before} -> {after} us")
            for reason in outcome.rejected:
                err.print(f"  rejected {reason.splitlines()[0]}")
    out.print(f"wrote {output}; use it with TILESTEP_TUNED={output} or tilestep.load_tuned")
