"""A folder for each operator family. The tests, `check`, `bench` and `tune` find its `FAMILY` here."""

import importlib
import pkgutil

from tilestep.harness.families.base import Family

_found: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.ispkg
]
FAMILIES = {family.name: family for family in sorted(_found, key=lambda family: family.order)}
CHECKS = [case for family in FAMILIES.values() for case in family.checks]
