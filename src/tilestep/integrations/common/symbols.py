"""Declaring the names of an engine that the adapters touch, and checking them against the installed engine."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from string import Template
from types import CodeType
from typing import Any

from tilestep.integrations.common.patches import SymbolMismatch, find


@dataclass(frozen=True)
class Symbol:
    """One name of an engine's. In its path and parameters, `$word` stands for what differs between releases."""

    template: str  # "module:attribute", or "module:attribute.member" for a method or a field.
    parts: tuple[str, ...]  # The parts that cannot do without it.
    spellings: Callable[[], Mapping[str, str]]  # Each `$word`, as the installed release has it.
    signature: str | None = None
    is_field: bool = False
    # If there are any, the symbol matters only where one of these conditions holds, such as a kind of device.
    only: tuple[str, ...] = ()
    late: bool = False  # Its module may start the device, so only a worker may import it.

    @property
    def path(self) -> str:
        return Template(self.template).substitute(self.spellings())

    @property
    def exists(self) -> bool:
        """Whether the installed release is meant to have it. One that is not spells the name as nothing."""
        return not self.path.endswith((":", "."))

    @property
    def name(self) -> str:
        return self.path.rpartition(":")[2]

    def get(self) -> Any:
        return find(self.path)

    def module(self) -> Any:
        return find(self.path.partition(":")[0])

    def is_class_of(self, instance: object) -> bool:
        """Whether `instance` is of exactly this class. It goes by the name, and so imports nothing."""
        return type(instance).__name__ == self.name

    def check(self) -> None:
        """Raise SymbolMismatch if the installed engine lacks this name, or gives it other parameters."""
        path = self.path
        if self.is_field:
            owner, _, field = path.rpartition(".")
            if not has_field(find(owner), field):
                raise SymbolMismatch(f"{path} is missing")
            return
        found = find(path)
        if self.signature is not None:
            if not callable(found):
                raise SymbolMismatch(f"{path} is no longer a function")
            expected = Template(self.signature).substitute(self.spellings())
            if (given := parameters(found)) != expected:
                raise SymbolMismatch(f"{path} takes {given}, and not {expected}")


class SymbolTable:
    """Every declared name of one engine."""

    def __init__(self, spellings: Callable[[], Mapping[str, str]]) -> None:
        self._spellings = spellings
        self._symbols: list[Symbol] = []

    def __iter__(self) -> Iterator[Symbol]:
        """The symbols that the installed release should have."""
        return (symbol for symbol in self._symbols if symbol.exists)

    def declare(
        self,
        path: str,
        parts: str,
        signature: str | None = None,
        *,
        fields: str = "",
        methods: Mapping[str, str] | None = None,
        only: str = "",
        late: bool = False,
    ) -> Symbol:
        """Add an object with its fields, and its methods with their signatures. Lists are separated by spaces."""
        symbol = Symbol(path, tuple(parts.split()), self._spellings, signature, only=tuple(only.split()), late=late)
        self._symbols += [
            symbol,
            *(replace(symbol, template=f"{path}.{name}", signature=text) for name, text in (methods or {}).items()),
            *(replace(symbol, template=f"{path}.{name}", signature=None, is_field=True) for name in fields.split()),
        ]
        return symbol

    def mismatches(self, parts: set[str], conditions: set[str], late: bool) -> dict[str, str]:
        """For each of `parts` that does not fit the installed engine, the first reason."""
        reasons: dict[str, str] = {}
        for symbol in self:
            needing = parts.intersection(symbol.parts).difference(reasons)
            if needing and symbol.late == late and (not symbol.only or conditions.intersection(symbol.only)):
                try:
                    symbol.check()
                except SymbolMismatch as error:
                    reasons.update(dict.fromkeys(needing, str(error)))
        return reasons


def parameters(function: Callable[..., Any]) -> str:
    """The names, order, kinds and defaults of a function's parameters, as they would be written."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def has_field(owner: Any, name: str) -> bool:
    """Whether `owner` has this attribute or, for a class, whether its instances will.

    No instance exists before a model is built, so we read the class's code. It counts if a method assigns to
    `x.name`, or holds the name as a string, as `register_parameter("name", ...)` does.
    """
    if name in dir(owner) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    return any(name in _names_written(function.__code__) for function in functions_of(owner))


def functions_of(owner: Any) -> Iterator[Any]:
    """The Python functions that a class defines or inherits, without their decorators."""
    for base in getattr(owner, "__mro__", ()):
        for member in vars(base).values():
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                yield function


@cache
def _names_written(code: CodeType) -> frozenset[str]:
    assigned = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
    return frozenset((*assigned, *(value for value in code.co_consts if isinstance(value, str))))
