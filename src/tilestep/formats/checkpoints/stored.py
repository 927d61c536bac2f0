"""One projection's tensors as a checkpoint holds them, and what they become."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from tilestep._core.checks import Shape, check_tensor
from tilestep.formats.base import WeightFormat

# Static scales for the activations, which we work out as we go or do not need.
_NOT_NEEDED = {"input_scale", "input_scale_2", "input_zero_point", "input_global_scale", "activation_scale"}
ONE_NUMBER: list[Shape] = [(), (1,), (1, 1)]


class Loaded(NamedTuple):
    """A projection in one of our formats, with K inputs."""

    format: WeightFormat
    parts: tuple[Tensor, ...]
    k: int


class Stored:
    """A projection's tensors, by the last part of their names. Every error gives a tensor's whole name.

    A `fused` one holds gate's rows and then up's.
    """

    def __init__(self, prefix: str, tensors: Mapping[str, Tensor], fused: bool = False) -> None:
        self.prefix, self.tensors, self.fused, self._unread = prefix, tensors, fused, set(tensors) - _NOT_NEEDED

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def unread(self) -> "Stored":
        """The same tensors, with none of them taken yet."""
        return Stored(self.prefix, self.tensors, self.fused)

    def whole_name(self, name: str) -> str:
        """Stacked tensors are named like gate_up_proj and gate_up_proj_scale_inv, with no word "weight"."""
        return (self.prefix + name).replace("_proj_weight", "_proj")

    def spelling(self, *names: str) -> str:
        """The first of these names that is there, or else the first."""
        return next((name for name in names if name in self), names[0])

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Tensor:
        if name not in self.tensors:
            self.refuse(name, f"is missing; that projection has only {', '.join(self.tensors)}")
        check_tensor(self.whole_name(name), self.tensors[name], dtypes, *shapes)
        self._unread.discard(name)
        return self.tensors[name]

    def numbers(self) -> list[Shape]:
        """The shapes of one number for the whole projection. Fused, gate and up may each have their own."""
        return [*ONE_NUMBER, *[(2,)] * self.fused]

    def refuse(self, name: str, why: str) -> NoReturn:
        raise ValueError(f"{self.whole_name(name)} {why}")

    def require_all_read(self, format: WeightFormat) -> None:
        """A tensor that we passed over could change the weights' meaning."""
        for name in sorted(self._unread):
            self.refuse(name, f"is no part of {format.name} weights, so their scheme is not served")


def for_each_row(numbers: Tensor, n: int) -> Tensor:
    """[n], from one number, one for each half of the rows, or one for each row."""
    return numbers.flatten().repeat_interleave(-(-n // max(numbers.numel(), 1)))[:n]
