"""Checking, timing and tuning the router and the whole MoE block."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.block.baselines import compare
from tilestep.harness.families.block.tables import CHANGING, CHECKS, benchmarks
from tilestep.harness.families.block.tuning import searches

FAMILY = Family("block", "Whole MoE block", 4, CHECKS, benchmarks, compare, CHANGING, searches)
