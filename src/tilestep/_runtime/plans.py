"""The cache of plans, and the look-up of a call's plan. A plan serves a whole size class, and keeps no tensor alive.

The look-up has two levels. A call's signature is what never changes for a layer: dtypes, devices, options and the
shapes of the weights. Within a signature, the guards that the planner recorded tell the size classes apart.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from tilestep._core.sizes import Guards, Size, TensorSpec
from tilestep._runtime.codegen import Function

ALIGNMENT = 16  # The widest access that a GPU thread makes, in bytes.
_MAX_SIGNATURES = 4096

Plan = TypeVar("Plan")
Packed = tuple[str, Sequence[Tensor | None], Sequence[int], Sequence[float]]
_caches: "weakref.WeakSet[PlanCache[Any]]" = weakref.WeakSet()


class Bundle:
    """An argument that holds tensors of its own, as `ExpertWeights` does."""

    def _operands(self) -> Sequence[Any]:
        """Return the bundle's tensors, and every other value that a plan depends on."""
        raise NotImplementedError

    def _operand_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _for_planner(self, operands: Sequence[Any]) -> "Bundle":
        """Return a copy of the bundle that holds these stand-ins in place of its `_operands`."""
        raise NotImplementedError

    def _pack(self) -> Packed:
        """Return the bundle as arguments that a torch op can take."""
        raise NotImplementedError

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        raise NotImplementedError


def read_call(values: list[Any], varying: Collection[int]) -> tuple[tuple[object, ...], list[int], list[int]]:
    """A call's signature, its changing sizes, and each value's address (0 unless it is a tensor).

    `varying` holds the positions of the values whose sizes change. Each bundle's operands are appended to `values`.
    """
    signature: list[object] = []
    sizes: list[int] = []
    addresses = []
    for position, value in enumerate(values):
        address = 0
        if value is None or value is True or value is False:
            signature.append(value)
        elif isinstance(value, Tensor):
            address = value.data_ptr()
            if position in varying:
                strides = value.stride()
                sizes += value.shape
                sizes += strides
                signature += (value.dtype, len(strides), value.device, not address % ALIGNMENT)
            else:
                signature += (value.dtype, value.shape, value.stride(), value.device, not address % ALIGNMENT)
        elif type(value) is int and position in varying:
            sizes.append(value)
            signature.append(Size)
        elif isinstance(value, Bundle):
            values += value._operands()  # This loop goes on to read them.
            signature.append(Bundle)
        else:
            signature += (type(value), value)  # The type keeps True, 1 and 1.0 apart.
        addresses.append(address)
    return tuple(signature), sizes, addresses


def stand_ins(values: Sequence[Any], varying: Collection[int], guards: Guards) -> list[Any]:
    """The values as a planner sees them. Each `Size` names its place in the sizes that `read_call` returns."""
    sizes: list[Size] = []

    def size(example: int) -> Any:
        sizes.append(Size(example, f"sizes[{len(sizes)}]", (), guards))
        return sizes[-1]

    def stand_in(position: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return size(value) if type(value) is int and position in varying else value
        convert = size if position in varying else int
        shape, strides = tuple(map(convert, value.shape)), tuple(map(convert, value.stride()))
        return TensorSpec(position, shape, strides, value.dtype, value.device, not value.data_ptr() % ALIGNMENT)

    return [stand_in(position, value) for position, value in enumerate(values)]


class _SizeClasses(NamedTuple):
    """The plans of one signature."""

    guards: Guards  # Those of all its plans.
    classify: Callable[[Sequence[int]], tuple[int, ...]]  # From a call's sizes, the value of each guard.
    plans: dict[tuple[int, ...], tuple[Any, Sequence[int]]]  # Each plan, with the sizes that it was made for.


class PlanCache(Generic[Plan]):
    """One operator's plans. A look-up takes no lock, so it never waits for a thread that is planning or compiling."""

    def __init__(self) -> None:
        self._signatures: dict[tuple[object, ...], _SizeClasses] = {}
        self._storing = threading.Lock()
        _caches.add(self)

    def find(self, signature: tuple[object, ...], sizes: Sequence[int]) -> Plan | None:
        classes = self._signatures.get(signature)
        found = classes and classes.plans.get(classes.classify(sizes))
        return found[0] if found else None

    def store(self, signature: tuple[object, ...], sizes: Sequence[int], guards: Guards, plan: Plan) -> None:
        with self._storing:
            if len(self._signatures) >= _MAX_SIGNATURES:
                self._signatures.clear()
            classes = self._signatures.get(signature)
            if classes is None or not guards.keys() <= classes.guards.keys():
                classes = self._signatures[signature] = _with_guards(classes, guards)
            classes.plans[classes.classify(sizes)] = plan, sizes


def _with_guards(old: _SizeClasses | None, added: Guards) -> _SizeClasses:
    """The same plans, filed under more guards. A plan still serves every call that agrees with its example on all."""
    guards = {**(old.guards if old else {}), **added}
    function = Function("classify", "sizes")
    function.add(f"return ({''.join(f'{function.expression(guard)}, ' for guard in guards.values())})")
    classify = function.compile()
    plans = {classify(sizes): (plan, sizes) for plan, sizes in (old.plans.values() if old else ())}
    return _SizeClasses(guards, classify, plans)


def forget_plans() -> None:
    """Drop every plan, after a change to something that planning reads."""
    for plans in list(_caches):
        plans._signatures.clear()
