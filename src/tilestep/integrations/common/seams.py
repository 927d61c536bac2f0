"""Finding, checking and replacing the pieces of an engine that the adapters stand in for."""

import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any


class Misfit(RuntimeError):
    """The installed engine is not what an adapter was written for."""


def find(path: str) -> Any:
    """The object at "module:attribute.attribute"."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise Misfit(f"{path} cannot be loaded ({error})") from error
    return found


def parameters(function: Callable[..., Any]) -> str:
    """The names, order, kinds and defaults of a function's parameters, as they would be written."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def find_like(path: str, expected: Callable[..., Any] | str) -> Any:
    """The function at `path`, which must have the parameters of `expected`."""
    found = find(path)
    wanted = expected if isinstance(expected, str) else parameters(expected)
    if parameters(found) != wanted:
        raise Misfit(f"{path} takes {parameters(found)}; expected {wanted}")
    return found


def require_fields(path: str, names: Collection[str]) -> None:
    """Require the class at `path` to have these attributes or dataclass fields."""
    owner = find(path)
    missing = [name for name in names if name not in {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}]
    if missing:
        raise Misfit(f"{path} has no {', '.join(missing)}")


def require_methods(path: str, methods: Mapping[str, Any]) -> None:
    """Require the class at `path` to have methods of these names, with the same parameters."""
    for name, method in methods.items():
        find_like(f"{path}.{name}", method)


def prepare_methods(path: str, methods: Mapping[str, Any]) -> Callable[[], None]:
    """Check these methods against the class at `path`, and return what puts them in the place of its own."""
    require_methods(path, methods)
    owner = find(path)

    def install() -> None:
        for name, method in methods.items():
            setattr(owner, name, method)

    return install


def rebind(original: object, replacement: object) -> None:
    """Replace `original` in every loaded module, since callers import it by name and sometimes under another."""
    for module in list(sys.modules.values()):
        # Read the namespace directly: a lazy module imports things when it is asked for an attribute.
        namespace = vars(module) if inspect.ismodule(module) else {}
        for name in [name for name, value in list(namespace.items()) if value is original]:
            namespace[name] = replacement


def namesake(stock: type, members: Mapping[str, Any]) -> type:
    """A subclass with the same name and module, since engines choose how to load a layer by its class's name."""
    return type(stock)(stock.__name__, (stock,), {**members, "__module__": stock.__module__})
