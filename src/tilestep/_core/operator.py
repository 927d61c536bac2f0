"""The path that every call takes: find its plan, check what varies, allocate, run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilestep._core.aliasing import AliasGuard
from tilestep._core.checks import checking_values
from tilestep._core.plans import PlanCache

# A call is a NamedTuple of an operator's arguments, one of them `out`.
Call = TypeVar("Call", bound=tuple[Any, ...])
# Takes the call and its result, and fills the result.
Run = Callable[[Any, Tensor], None]

_library = torch.library.Library("tilestep", "DEF")


class _Plan(NamedTuple):
    guard: AliasGuard
    run: Run


@dataclass
class Operator(Generic[Call]):
    check: Callable[[Call], None]  # Shapes, dtypes, devices and options.
    check_values: Callable[[Call], None]  # Device values, under TILESTEP_CHECK_VALUES.
    allocate: Callable[[Call], Tensor]
    prepare: Callable[[Call, Tensor], Run]
    written: Collection[str]
    in_place: Collection[str] = ()
    # For a call that nests tensors inside its fields: a NamedTuple with every tensor and option at the top.
    flatten: Callable[[Call], Any] | None = None
    _plans: PlanCache[_Plan] = field(default_factory=PlanCache)

    def __call__(self, call: Any) -> Tensor:
        flat = call if self.flatten is None else self.flatten(call)
        (guard, run), addresses = self._plans.find(flat, self._plan, call, flat)
        guard(addresses)
        if checking_values():
            self.check_values(call)
        out = self.allocate(call) if call.out is None else call.out
        run(call, out)
        return out

    def _plan(self, call: Any, flat: Any) -> _Plan:
        self.check(call)
        guard = AliasGuard(flat._fields, flat, self.written, self.in_place)
        return _Plan(guard, self.prepare(call, self.allocate(call) if call.out is None else call.out))


def run_program(program: Callable[..., None]) -> Run:
    """Run a kernel program whose operands are the call's fields, then its result."""
    return lambda call, out: program(*call, out)


def register(name: str, parameters: str, function: Callable[..., object]) -> Callable[..., None]:
    """Give `function` to torch.compile as an opaque op that only mutates. Eager calls skip the dispatcher.

    Callers make a plain tuple of their call before slicing it, which torch 2.7 cannot trace otherwise.
    """

    def implementation(*arguments: object) -> None:
        function(*arguments)

    _library.define(f"{name}({parameters}) -> ()")
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilestep::{name}", lambda *arguments: None, lib=_library)
    return getattr(torch.ops.tilestep, name).default
