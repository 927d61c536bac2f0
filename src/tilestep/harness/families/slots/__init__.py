"""Checking, timing and tuning slot mapping."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.slots.baselines import compare
from tilestep.harness.families.slots.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.slots.tuning import searches

FAMILY = Family("slots", "Slot mapping", 2, CHECKS, benchmarks, compare, CHANGING, searches)
