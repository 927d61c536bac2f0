"""Refusing a destination that shares memory with itself or with another argument."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._core.sizes import TensorSpec, example_of
from tilestep._runtime.codegen import Function

_SEARCH_LIMIT = 10**6  # NumPy's exact overlap search is exponential in the worst case.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor | TensorSpec) -> "_Layout":
        size = tensor.element_size()
        return cls(tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def line(self) -> "_Layout":
        """The layout of one entry of its first axis."""
        return _Layout(self.shape[1:], self.strides[1:], self.itemsize)

    def at(self, address: int) -> Any:
        """Return an array with this layout at `address`, for NumPy's overlap test. Its memory is never read."""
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


def overlap_check(
    names: Sequence[str], specs: Sequence[Any], written: Collection[str], in_place: Collection[str]
) -> Callable[..., None]:
    """A function of a call's values, sizes and addresses, which raises if a `written` tensor overlaps anything.

    `in_place` is a pair that may be the very same view. The function compares address ranges, which settles almost
    every call. Only where two ranges meet does it ask NumPy whether the elements do.
    """
    layouts = {i: _Layout.of(spec) for i, spec in enumerate(specs) if isinstance(spec, TensorSpec)}
    function = Function("check_overlaps", "values, sizes, addresses")
    source, seldom = function.expression, function.in_place
    for i in (i for i in layouts if names[i] in written):
        for condition in _self_overlap_conditions(layouts[i]):
            function.add(f"if {source(condition)}: {source(_refuse_expanded)}({names[i]!r}, values[{i}])")
        for j in (j for j in layouts if names[j] not in written or j < i):
            meet = f"{source(-layouts[j].span)} < addresses[{j}] - addresses[{i}] < {source(layouts[i].span)}"
            if {names[i], names[j]} == set(in_place):
                ours, theirs = (", ".join(map(seldom, (*layouts[k].shape, *layouts[k].strides))) for k in (i, j))
                meet += f" and (addresses[{i}], {ours}) != (addresses[{j}], {theirs})"
            if layouts[i].shape and layouts[j].shape:
                # An engine's pools are views of one buffer of pages, in which each has a place of its own.
                page, other = seldom(layouts[i].strides[0]), seldom(layouts[j].strides[0])
                apart = f"{seldom(layouts[i].line.span)} <= (addresses[{j}] - addresses[{i}]) % {page}"
                meet += f" and not (0 < {page} == {other} and {apart} <= {page} - {seldom(layouts[j].line.span)})"
            pair = f"{names[i]!r}, values[{i}], {names[j]!r}, values[{j}]"
            function.add(f"if {meet}: {source(_refuse_overlap)}({pair})")
    function.add("return None")
    return function.compile()


def _self_overlap_conditions(layout: _Layout) -> Iterator[Any]:
    """Conditions that are all false if each axis steps over everything that the axes inside it span."""
    inside = layout.itemsize
    for size, stride in sorted(zip(layout.shape, layout.strides, strict=True), key=lambda axis: example_of(axis[1])):
        yield (size > 1) * (stride < inside)
        inside = inside + (size - 1) * stride


def _refuse_expanded(name: str, tensor: Tensor) -> None:
    if tensor.numel() and _overlaps_itself(_Layout.of(tensor)):
        raise Unsupported(f"{name} is written, but its elements share memory; pass one that is not expanded")


def _refuse_overlap(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.is_meta or not tensor.numel() or not other.numel():
        return
    if _overlap(_Layout.of(tensor), _Layout.of(other), other.data_ptr() - tensor.data_ptr()):
        raise Unsupported(f"{name} overlaps {other_name} in memory; pass separate tensors")
