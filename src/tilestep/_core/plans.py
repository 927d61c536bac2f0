"""Plans: whatever follows from a call's shapes, strides, dtypes and options is worked out once.

A plan holds no tensor, so it serves every later call with the same signature.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

ALIGNMENT = 16  # The widest access that a GPU thread makes, in bytes.
_CAPACITY = 4096

Plan = TypeVar("Plan")
_caches: "weakref.WeakSet[PlanCache[Any]]" = weakref.WeakSet()


class PlanCache(Generic[Plan]):
    def __init__(self) -> None:
        self._plans: dict[tuple[object, ...], Plan] = {}
        _caches.add(self)

    def find(self, values: Iterable[object], make: Callable[..., Plan], *arguments: object) -> tuple[Plan, list[int]]:
        """The plan for a call with these `values`, and each value's address (0 unless it is a tensor).

        `make(*arguments)` checks the call and plans it, the first time that its signature is seen.
        """
        signature: list[object] = []
        addresses = []
        try:
            for value in values:
                if value is not None and isinstance(value, Tensor):
                    address = value.data_ptr()
                    signature += (value.shape, value.stride(), value.dtype, value.device, address % ALIGNMENT)
                    addresses.append(address)
                else:
                    # The type keeps True, 1 and 1.0 apart.
                    signature += (value, type(value))
                    addresses.append(0)
            key = tuple(signature)
            plan = self._plans.get(key)
        except (TypeError, RuntimeError):
            # An unhashable value or a tensor without storage: the checks can name it.
            make(*arguments)
            raise
        if plan is None:
            plan = make(*arguments)
            if len(self._plans) >= _CAPACITY:
                self._plans.clear()
            self._plans[key] = plan
        return plan, addresses

    def clear(self) -> None:
        self._plans.clear()


def forget_plans() -> None:
    """Drop every plan, after a change to something that planning reads."""
    for plans in list(_caches):
        plans.clear()
