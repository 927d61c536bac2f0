"""The path that every call takes: allocate its results, find its plan, check for overlaps, run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilestep._core.checks import checking_values
from tilestep._core.sizes import Guards
from tilestep._runtime.aliasing import overlap_check
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import Bundle, CallReader, PlanCache, stand_ins
from tilestep._runtime.target import check_backend
from tilestep._runtime.torch_op import TorchOp

# A call is a NamedTuple of an operator's arguments and outputs.
Call = TypeVar("Call", bound=tuple[Any, ...])
# What a planner returns: kernel launches, or a Python function that takes the call and fills its outputs.
Implementation = Pipeline | Callable[[Any], object]

_planning = ContextVar("planning", default=False)


@contextmanager
def planning() -> Iterator[None]:
    """Make this thread's operator calls check, plan and compile, but run nothing. This is how callers warm up."""
    token = _planning.set(True)
    try:
        yield
    finally:
        _planning.reset(token)


class _Plan(NamedTuple):
    """What an operator runs for one size class. Both functions take a call's values, changing sizes and addresses."""

    check_overlaps: Callable[..., None]
    run: Callable[..., object]


class Operator(Generic[Call]):
    """Runs calls of one type, and checks and plans each size class only once.

    `check` raises for a wrong shape, dtype, device or option, and `plan` chooses the implementation. Both are given
    the call with stand-ins for its tensors. `check_values` reads the device, and runs only under TILESTEP_CHECK_VALUES.

    The other arguments name fields of the call. `varying` are the tensors and ints whose sizes follow the batch.
    `outputs` are returned, and each has a function that allocates it if it is None. `mutated` are the destinations
    that a caller may pass, which must overlap nothing. `in_place` is a pair of them that may be one view.
    An operator with a `name` is also a torch op, and torch.compile can trace its calls.
    """

    def __init__(
        self,
        call_type: type[Call],
        *,
        name: str | None = None,
        plan: Callable[[Call], Implementation],
        varying: Collection[str],
        check: Callable[[Call], None] = lambda call: None,
        check_values: Callable[[Call], None] | None = None,
        outputs: Mapping[str, Callable[[Call], Tensor]] | None = None,
        mutated: Collection[str] = (),
        in_place: Collection[str] = (),
    ) -> None:
        self._type: Any = call_type
        self._fields: Sequence[str] = call_type._fields  # type: ignore[attr-defined]
        self._check, self._check_values, self._planner = check, check_values, plan
        self._varying = frozenset(map(self._fields.index, varying))
        self._read = CallReader(self._varying).read
        self._outputs = [(self._fields.index(field), allocate) for field, allocate in (outputs or {}).items()]
        self._written, self._in_place = mutated, in_place
        self._plans: PlanCache[_Plan] = PlanCache()
        self._torch_op: Any = name and TorchOp(name, call_type, {*mutated, *(outputs or ())}, self._run)

    def __call__(self, call: Call) -> Any:
        """Run the call, and return its one output or a tuple of them all."""
        if self._torch_op and torch.compiler.is_compiling():
            values = self._with_outputs(call)
            self._torch_op.trace(values)
        else:
            values = self._run(call)
        if len(self._outputs) == 1:
            return values[self._outputs[0][0]]
        return tuple([values[position] for position, _ in self._outputs])

    def _run(self, call: Call) -> list[Any]:
        """The torch op calls this too. It must not ask `is_compiling`, which is true while any thread compiles."""
        try:
            values = self._with_outputs(call)
            signature, sizes, addresses = self._read(values)
            plan = self._plans.find(signature, sizes)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            self._check(call)  # An argument is unhashable, or is no dense tensor. The checks can name it.
            check_backend(getattr(call, "backend", None))
            raise
        if plan is None:
            self._check(call)
            guards: Guards = {}
            plan = self._make_plan(values, guards)
            self._plans.store(signature, sizes, guards, plan)
        if not _planning.get():
            plan.check_overlaps(values, sizes, addresses)
            if self._check_values and checking_values():
                self._check_values(call)
            plan.run(values, sizes, addresses)
        return values

    def _with_outputs(self, call: Call) -> list[Any]:
        values = list(call)
        for position, allocate in self._outputs:
            if values[position] is None:
                values[position] = allocate(call)
        return values

    def _make_plan(self, values: list[Any], guards: Guards) -> _Plan:
        specs, names, count = stand_ins(values, self._varying, guards), list(self._fields), len(self._fields)
        fields, bundled = specs[:count], iter(specs[count:])
        for position, value in enumerate(fields):
            if isinstance(value, Bundle):
                own = value._operand_names()
                names += [f"{names[position]}.{name}" for name in own]
                fields[position] = value._for_planner(list(islice(bundled, len(own))))
        call = self._type._make(fields)
        self._check(call)  # Each comparison becomes a guard, so a later call that fails one finds no plan.
        implementation, make = self._planner(call), self._type._make
        check_overlaps = overlap_check(names, specs, self._written, self._in_place)
        if isinstance(implementation, Pipeline):
            return _Plan(check_overlaps, implementation.build())
        return _Plan(check_overlaps, lambda values, sizes, addresses: implementation(make(values[:count])))
