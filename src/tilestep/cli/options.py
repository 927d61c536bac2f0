"""The arguments that several commands take."""

from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilestep._core.files import expanded
from tilestep.formats import FORMATS, format_named
from tilestep.formats.base import WeightFormat
from tilestep.harness.families import FAMILIES

if TYPE_CHECKING:

    class Family(str, Enum): ...

else:
    Family = Enum("Family", {name: name for name in FAMILIES}, type=str)


class Engine(str, Enum):
    vllm = "vllm"
    sglang = "sglang"


OneFamily = Annotated[Family | None, typer.Argument(help="One operator family. The default is all of them.")]
Device = Annotated[str | None, typer.Option(help="A torch device, such as cuda:1. The default is the best present.")]
Backend = Annotated[str | None, typer.Option(help="torch, triton or ascend. The default follows the device.")]
RankCount = Annotated[
    int | None, typer.Option(min=1, help="Expert parallelism over this many ranks: our own, or torchrun's.")
]

FORMAT_HELP = f"The experts' weights: {', '.join(FORMATS)}."


def path_option(*names: str, help: str) -> Any:
    """Declare a path option that expands ~, which a shell does not do in `--json=~/run.json`."""
    return typer.Option(*names, help=help, parser=expanded, metavar="PATH")


def format_option(name: str, **sizes: Any) -> WeightFormat:
    """Parse --format. Every command also takes bf16, which is serve-bench's word for unquantised weights."""
    return format_named("float" if name.lower() == "bf16" else name, "--format", **sizes)


def chosen_format(name: str | None, floats: bool, **sizes: Any) -> str | None:
    """The key of the format that --format or --float names, if either does."""
    if name is None:
        return "float" if floats else None
    format = format_option(name, **sizes)
    if floats and format.name != "float":
        raise ValueError(f"--float does not go with --format {name}")
    return format.key
