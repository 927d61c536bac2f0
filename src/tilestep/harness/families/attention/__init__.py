"""Checking and timing attention for decode and verify steps."""

from tilestep.harness.families.attention.baselines import compare
from tilestep.harness.families.attention.tables import CHECKS, benchmarks
from tilestep.harness.families.base import Family

FAMILY = Family("attention", "Attention", 8, CHECKS, benchmarks, compare)
