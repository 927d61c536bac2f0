"""The arguments that several commands take."""

from enum import Enum
from typing import Annotated

import typer


class Family(str, Enum):
    conv = "conv"
    slots = "slots"
    moe = "moe"


OneFamily = Annotated[Family | None, typer.Argument(help="One operator family. The default is all three.")]
Device = Annotated[str | None, typer.Option(help="A torch device, such as cuda:1. The default is the best present.")]
Backend = Annotated[str | None, typer.Option(help="torch, triton or ascend. The default follows the device.")]
RankCount = Annotated[
    int | None, typer.Option(min=1, help="Expert parallelism over this many ranks: our own, or torchrun's.")
]
