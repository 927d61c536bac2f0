"""Private copies of a model's functions, in which some global names mean something else.

transformers' conv functions are globals of each model's module. Assigning to those would change every model of the
family in the process.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn

from tilestep._core.checks import Unsupported


def plain_function(value: Any, name: str) -> Any:
    """The function called `name`. The `kernels` package turns it into a module whose forward closes over it."""
    if not isinstance(value, nn.Module):
        return value
    for cell in type(value).forward.__closure__ or ():
        if getattr(cell.cell_contents, "__name__", None) == name:
            return cell.cell_contents
    raise Unsupported(f"its {name} is wrapped in a way that we do not know")


def global_names(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that `function` mentions, under any decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def rebound(function: Any, names: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` and of its decorators, which finds `names` in place of those globals."""
    if not isinstance(function, FunctionType):
        raise Unsupported("its forward is wrapped in a way that we do not know")
    scope, cells, attributes = function.__globals__, function.__closure__ or (), dict(vars(function))
    if (wrapped := attributes.get("__wrapped__")) is None:
        # Given a `__name__`, torch.compile would look the globals up in the real module.
        scope = {name: value for name, value in {**scope, **names}.items() if name != "__name__"}
    elif any(cell.cell_contents is wrapped for cell in cells):
        inner = attributes["__wrapped__"] = rebound(wrapped, names)
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        raise Unsupported("its forward is wrapped in a way that we do not know")
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(attributes)
    return copy
