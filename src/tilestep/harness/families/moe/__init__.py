"""Checking, timing and tuning the MoE."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.moe.baselines import compare
from tilestep.harness.families.moe.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.moe.tuning import searches

FAMILY = Family("moe", "Mixture of experts", 3, CHECKS, benchmarks, compare, CHANGING, searches)
