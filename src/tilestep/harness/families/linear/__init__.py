"""Checking, timing and tuning the norm and its projections."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.linear.baselines import compare
from tilestep.harness.families.linear.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.linear.tuning import searches

FAMILY = Family("linear", "Norm and projections", 6, CHECKS, benchmarks, compare, CHANGING, searches)
