"""Checking, timing and tuning the conv operators."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.conv.baselines import compare
from tilestep.harness.families.conv.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.conv.tuning import searches

FAMILY = Family("conv", "Causal conv1d", 1, CHECKS, benchmarks, compare, CHANGING, searches)
