"""Optional packages."""

import importlib
from types import ModuleType


class MissingExtra(ValueError):
    """A command needs a package that is not installed."""


def import_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtra(
            f"this needs {package}, which does not import ({error}); run: pip install {package}"
        ) from error
