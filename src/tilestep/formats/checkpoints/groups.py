"""Groups of inputs that share a scale."""

import torch
from torch import Tensor

from tilestep._core.checks import INDICES
from tilestep._core.intmath import ceil_div
from tilestep.formats.checkpoints.stored import Stored
from tilestep.formats.int4 import GROUP_SIZES, WHOLE_ROW
from tilestep.formats.schemes import Scheme


def group_size(stored: Stored, name: str, k: int, groups: int, scheme: Scheme, bits: int = 4) -> int:
    """The size that cuts K inputs into so many groups. It is the config's, if that has one."""
    sizes = [scheme.group_size] if scheme.group_size else [WHOLE_ROW, *GROUP_SIZES, max(k // max(groups, 1), 1)]
    fitting = [size for size in sizes if groups == (ceil_div(k, size) if size > 0 else 1)]
    if not fitting:
        expected = f"the config's group size of {scheme.group_size} and bits {bits}"
        expected = expected if scheme.group_size else "a group size of 16 to 128"
        stored.refuse(name, f"has {groups} groups for {k} inputs; expected {expected}")
    size = next((size for size in fitting if k % size == 0), fitting[0])
    if size != WHOLE_ROW and size % 16:
        stored.refuse(name, f"has groups of {size} inputs, and only multiples of 16 are served")
    return size


def require_in_order(stored: Stored, name: str, k: int, size: int) -> None:
    if name in stored:
        groups = stored.take(name, INDICES, (k,), (0,))
        if (groups != torch.arange(len(groups), device=groups.device) // (size if size > 0 else k)).any():
            stored.refuse(name, "is shuffled, and activation order (desc_act, actorder) is not served")


def regrouped(grid: Tensor, size: int, smaller: int, k: int) -> Tensor:
    """The same values for groups of a size that divides theirs. A whole row may be cut into groups of any size."""
    if smaller == size:
        return grid
    count = ceil_div(k, smaller)
    return grid.repeat_interleave(count if size == WHOLE_ROW else min(size // smaller, count), 1)[:, :count]
