"""What a case is timed against: its roofline, plain PyTorch, and the peers that are installed."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

from torch import Tensor

from tilestep.harness.cases import Arguments
from tilestep.harness.measure.timing import Calls

PLAIN = "PyTorch"


@dataclass(frozen=True)
class Baseline:
    """Another way to get a case's result. Of baselines with one name, the fastest is reported."""

    name: str
    # Does what an engine would do ahead of time, and returns the call to time.
    bind: Callable[[Arguments], Callable[[], Tensor]]
    setting: str = ""
    graphable: bool = True
    # Baselines round differently, or skip int8. This relative error only makes sure that they do the same job.
    tolerance: float = 0.1


@dataclass(frozen=True)
class Comparison:
    """Everything that is timed for one case."""

    rotation: list[Arguments]  # Copies of the inputs, which together outsize the cache.
    rooflines: list[Calls]  # Ways of only moving the same bytes. The fastest is the case's limit.
    baselines: list[Baseline] = field(default_factory=list)
    eager_only: bool = False


import_failures: dict[str, str] = {}


@cache
def peer(name: str) -> ModuleType | None:
    """A peer's module, or None. A peer that is installed but does not import is noted in `import_failures`."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except Exception as error:  # A peer's import can fail in any way, and must not end our run.
        if not (isinstance(error, ModuleNotFoundError) and error.name == package):
            import_failures[package] = f"{type(error).__name__}: {error}"
        return None
