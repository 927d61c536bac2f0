"""What must wait until vLLM has loaded a layer, since only then does it lay the weights out for a kernel."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

_waiting: "WeakKeyDictionary[Any, Callable[[Any], None]]" = WeakKeyDictionary()


def when_loaded(module: Any, decide: Callable[[Any], None]) -> None:
    """`decide` will be called with the module. It must not refer to the module itself, or that is never freed."""
    _waiting[module] = decide


def finish() -> None:
    """Call this once every weight is loaded, and before any layer runs."""
    waiting = list(_waiting.items())
    _waiting.clear()
    for module, decide in waiting:
        decide(module)


def loaded_modules(worker: Any) -> Iterator[Any]:
    """Every module of the worker's model, and then of its drafter's."""
    for model in filter(None, (worker.model_runner.get_model(), worker.model_runner.get_draft_model())):
        yield from model.modules()
