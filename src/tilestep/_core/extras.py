"""Optional packages."""

import importlib
import re
from types import ModuleType

# An older one imports, and then has no layer that we serve.
_OLDEST = {"transformers": "5.17"}


class MissingExtra(ValueError):
    """A package is not installed, or is too old."""


def import_extra(module: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this needs {package}, which does not import ({error}); run: pip install {package}"
        ) from error
    if (oldest := _OLDEST.get(module)) and release(found := imported.__version__) < release(oldest):
        raise MissingExtra(f"this needs {package} {oldest}, and {found} is installed; run: pip install -U {package}")
    return imported


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a package's version."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
