"""Checking and timing the norms, the rotation and the cache write before a gated attention."""

from tilestep.harness.families.base import Family
from tilestep.harness.families.rope.baselines import compare
from tilestep.harness.families.rope.tables import CHECKS, benchmarks

FAMILY = Family("rope", "Before attention", 7, CHECKS, benchmarks, compare)
