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


class CallReader:
    """Reads a call's signature, its changing sizes, and each value's address (0 unless it is a tensor).

    `varying` holds the positions of the values whose sizes change. Each bundle's operands are appended to the values.
    The reading is most of a call's cost on the host, so each sequence of types gets a function with no loop or branch.
    """

    def __init__(self, varying: Collection[int] = ()) -> None:
        self._varying = varying
        self._functions: dict[tuple[type, ...], Callable[..., Any]] = {}

    def read(self, values: list[Any]) -> tuple[tuple[object, ...], Sequence[int], Sequence[int]]:
        types = tuple(map(type, values))
        if (function := self._functions.get(types)) is None:
            function = self._functions[types] = self._write(types)
        return function(values)

    def _write(self, types: Sequence[type]) -> Callable[..., Any]:
        function = Function("read", "values")
        function.add(f"[{', '.join(f'v{position}' for position in range(len(types)))}] = values")
        signature, sizes, addresses, bundles = [], [], ["0"] * len(types), []
        for position, kind in enumerate(types):
            value, varies = f"v{position}", position in self._varying
            if issubclass(kind, Tensor):
                address, strides = function.local(f"{value}.data_ptr()"), function.local(f"{value}.stride()")
                layout = f"len({strides})" if varies else f"{value}.shape, {strides}"
                signature.append(f"{value}.dtype, {layout}, {value}.device, not {address} % {ALIGNMENT}")
                sizes += [f"*{value}.shape, *{strides}"] * varies
                addresses[position] = address
            elif kind is int and varies:
                signature.append(function.expression(Size))
                sizes.append(value)
            elif issubclass(kind, Bundle):
                signature.append(function.expression(Bundle))
                bundles.append(f"*{value}._operands()")
            else:  # The type keeps True, 1 and 1.0 apart.
                signature.append(value if kind in (bool, type(None)) else f"{function.expression(kind)}, {value}")
        if bundles:
            function.add(f"values += (operands := [{', '.join(bundles)}])")
            function.add(f"signature, _, addresses = {function.expression(CallReader().read)}(operands)")
            signature.append("signature")
            addresses.append("*addresses")
        key = "".join(f"{item}, " for item in signature)
        function.add(f"return ({key}), [{', '.join(sizes)}], [{', '.join(addresses)}]")
        return function.compile()


def stand_ins(values: Sequence[Any], varying: Collection[int], guards: Guards) -> list[Any]:
    """The values as a planner sees them. Each `Size` names its place in the sizes that a `CallReader` returns."""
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
