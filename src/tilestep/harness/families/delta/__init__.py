"""Checking, timing and tuning the gated delta rule."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.delta.baselines import compare
from tilestep.harness.families.delta.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.delta.tuning import searches

FAMILY = Family("delta", "Gated delta rule", 5, CHECKS, benchmarks, compare, CHANGING, searches)
