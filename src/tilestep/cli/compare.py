"""`tilestep compare`."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from tilestep._core.checks import dtype_name
from tilestep._core.extras import import_extra
from tilestep._core.files import check_replaceable, expanded
from tilestep.cli.console import out, progress_bar, ready
from tilestep.cli.options import Backend, Device, format_option, path_option
from tilestep.formats import FORMATS
from tilestep.harness.compare import scoring
from tilestep.harness.compare.text_file import read_text
from tilestep.harness.families.moe.layer_file import Layer


def compare(
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its folder.")],
    format: Annotated[str, typer.Option(help=f"The experts' format: {', '.join(FORMATS)}.")] = "int8",
    text: Annotated[Path | None, path_option(help="The text to score. The default is a built-in sample.")] = None,
    prompt: Annotated[str, typer.Option(help="What to generate from.")] = "Why does the sea have tides?",
    new_tokens: Annotated[int, typer.Option(min=2, help="How many tokens to generate.")] = 48,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to score.")] = 4096,
    save_layer: Annotated[Path | None, path_option(help="Store the middle layer, for `bench moe --layer`.")] = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Run a model as it is, and with our conv and quantised experts: text, perplexity, memory and speed."""
    model = str(expanded(model)) if model.startswith("~") else model
    format = format_option(format).name
    content = read_text(text)
    if save_layer is not None:
        check_replaceable(save_layer, "a saved layer", Layer.read)
        import_extra("safetensors")
    machine = ready(device, backend)
    with progress_bar(4) as show:
        show(advance=-1)
        begin = partial(show, advance=1)
        result = scoring.compare(model, format, content, prompt, new_tokens, max_tokens, machine, begin)
    both = {
        f"stock ({dtype_name(result.dtype)})": result.stock,
        f"tilestep ({result.layer.weights.format})": result.ours,
    }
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
    for operator, layers in Counter(result.patch.replaced.values()).items():
        out.print(f"{operator}: {layers} layers replaced; they served {result.patch.calls[operator]} calls")
    for name, reason in result.patch.declined.items():
        out.print(f"left as it was: {name}, since {reason}")
    if result.unused:
        out.print(f"not used by either model, since config.json has no place for them: {result.unused}")
    if save_layer is not None:
        result.layer.write(save_layer)
        out.print(f"saved {result.layer.name} to {save_layer}")
