"""Refusing a destination that shares memory with itself or with another argument."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_SEARCH_LIMIT = 10**6  # NumPy's exact overlap search is exponential in the worst case.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        size = tensor.element_size()
        return cls(tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size)

    @property
    def span(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def at(self, address: int) -> Any:
        """An array with this layout, for NumPy to reason about. It is never read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True)}))


@lru_cache(maxsize=256)
def _overlap(first: _Layout, second: _Layout, distance: int) -> bool:
    """Whether two views share a byte. Column slices of one matrix interleave, and do not."""
    base = 1 << 56
    return bool(np.may_share_memory(first.at(base), second.at(base + distance), max_work=_SEARCH_LIMIT))  # type: ignore[call-overload,arg-type]


def _overlaps_itself(layout: _Layout) -> bool:
    for axis, size in enumerate(layout.shape):
        # Two colliding elements first differ on some axis, and can be shifted so that one has index 0 there.
        head = layout._replace(shape=(1, *layout.shape[axis + 1 :]), strides=layout.strides[axis:])
        rest = head._replace(shape=(size - 1, *head.shape[1:]))
        if size > 1 and _overlap(head, rest, layout.strides[axis]):
            return True
    return False


class AliasGuard:
    """Checks the addresses of calls that share one set of shapes and strides.

    `written` names the destinations. `in_place` is a pair that may be the very same view.
    """

    def __init__(
        self,
        names: Sequence[str],
        values: Sequence[object],
        written: Collection[str],
        in_place: Collection[str] = (),
    ) -> None:
        self._names = names
        self._in_place = set(in_place)
        self._layouts = {i: _Layout.of(v) for i, v in enumerate(values) if isinstance(v, Tensor) and v.numel()}
        targets = [i for i in self._layouts if names[i] in written]
        for i in targets:
            if _overlaps_itself(self._layouts[i]):
                raise ValueError(f"{names[i]} is written, but its elements share memory; pass one that is not expanded")
        self._pairs = [
            (i, j, -other.span, self._layouts[i].span)
            for i in targets
            for j, other in self._layouts.items()
            if j not in targets or j < i
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for i, j, low, high in self._pairs:
            if low < addresses[j] - addresses[i] < high:
                self._look_closer(i, j, addresses[j] - addresses[i])

    def _look_closer(self, i: int, j: int, distance: int) -> None:
        first, second = self._layouts[i], self._layouts[j]
        if distance == 0 and first == second and {self._names[i], self._names[j]} == self._in_place:
            return
        if _overlap(first, second, distance):
            raise ValueError(f"{self._names[i]} overlaps {self._names[j]} in memory; pass separate tensors")
