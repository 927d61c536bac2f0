"""A bank is one tensor of every expert: a stack with the experts on its first axis, or a tensor for each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Shape, Unsupported, check_tensor

Bank = Tensor | Sequence[Tensor]


def frozen(bank: Any) -> Any:
    return tuple(bank) if isinstance(bank, list) else bank


def first_of(bank: Any) -> Tensor:
    """Return the stack, or the first expert's tensor."""
    return bank[0] if isinstance(bank, (list, tuple)) else bank


def tensors_of(banks: Sequence[Any]) -> list[Tensor]:
    return [tensor for bank in banks for tensor in (bank if isinstance(bank, tuple) else (bank,))]


def check_bank(
    name: str,
    bank: Any,
    dtypes: Sequence[torch.dtype],
    shapes: Sequence[Shape],
    experts: int | None = None,
    device: torch.device | None = None,
) -> None:
    """`shapes` are those of one expert. A list must have been made a tuple, and all its tensors have one dtype."""
    if not isinstance(bank, tuple):
        count = "experts" if experts is None else experts
        check_tensor(name, bank, dtypes, *((count, *shape) for shape in shapes), device=device)
        return
    if experts is not None and len(bank) != experts:
        raise Unsupported(f"{name} is a list of {len(bank)} tensors; expected {experts}, one per expert")
    for index, tensor in enumerate(bank):
        check_tensor(f"{name}[{index}]", tensor, (bank[0].dtype,) if index else dtypes, *shapes, device=device)


def map_experts(function: Callable[[Tensor], Sequence[Tensor]], bank: Bank) -> list[Bank]:
    """Return a bank for each result of `function`, which takes one expert at a time to keep its temporaries small."""
    if not isinstance(bank, Tensor):
        return [list(parts) for parts in zip(*map(function, bank), strict=True)]
    stacks: list[Any] = []
    for index, expert in enumerate(bank):
        parts = function(expert)
        stacks = stacks or [part.new_empty(len(bank), *part.shape) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index] = part
    return stacks
