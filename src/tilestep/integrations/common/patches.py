"""Finding and replacing the pieces of an engine that the adapters stand in for."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any


class SymbolMismatch(RuntimeError):
    """The installed engine is not what an adapter was written for."""


def find(path: str) -> Any:
    """The object at "module:attribute.attribute"."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except Exception as error:  # A module of the engine's may fail in any way, as when a GPU library is missing.
        raise SymbolMismatch(f"{path} cannot be loaded ({error})") from error
    return found


def rebind(original: object, replacement: object) -> None:
    """Replace `original` in every loaded module, since callers import it by name and sometimes under another."""
    for module in list(sys.modules.values()):
        # Read the namespace directly: a lazy module imports things when it is asked for an attribute.
        namespace = vars(module) if inspect.ismodule(module) else {}
        for name in [name for name, value in list(namespace.items()) if value is original]:
            namespace[name] = replacement


class Patches(ExitStack):
    """What one part has changed in its engine. `close` puts the engine's own code back."""

    def set(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def set_methods(self, owner: type, *methods: Callable[..., Any]) -> None:
        for method in methods:
            self.set(owner, method.__name__, method)

    def after(self, owner: type, name: str, then: Callable[[Any], object]) -> None:
        """Make a method call `then` with its object, before it returns."""
        stock = getattr(owner, name)

        @wraps(stock)
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = stock(self, *arguments, **keywords)
            then(self)
            return result

        self.set(owner, name, method)

    def rebind(self, original: object, replacement: object) -> None:
        rebind(original, replacement)
        self.callback(rebind, replacement, original)


def same_name_subclass(stock: type, members: Mapping[str, Any]) -> type:
    """A subclass with the same name and module, since engines choose how to load a layer by its class's name."""
    return type(stock)(stock.__name__, (stock,), {**members, "__module__": stock.__module__})
