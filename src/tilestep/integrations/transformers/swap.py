"""Changing the methods of one module, and of no other of its class."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import same_name_subclass

_HOOKED = "_old_forward"  # Where accelerate's device hooks keep the method that they wrap.


def is_swapped(module: nn.Module) -> bool:
    return hasattr(type(module), "_tilestep_stock")


def check_swappable(module: nn.Module) -> None:
    own = vars(module)
    running = own.get(_HOOKED, own.get("forward"))
    if running is not None and getattr(running, "__func__", None) is not type(module).forward:
        raise Unsupported("something else has already replaced its forward")


def swap_methods(module: nn.Module, **methods: Callable[..., Any]) -> None:
    """Give the module a subclass of the same name. It keeps its hooks and parameters, and gains no reference cycle."""
    stock = type(module)
    _set_class(module, same_name_subclass(stock, {**methods, "_tilestep_stock": stock}))


def restore_methods(module: Any) -> None:
    _set_class(module, module._tilestep_stock)


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    own = vars(module)
    # A method that is bound already would go on running the other class's code.
    if bound := next((name for name in (_HOOKED, "forward") if name in own), None):
        own[bound] = MethodType(kind.forward, module)
