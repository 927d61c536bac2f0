"""A layer's expert weights: how they are laid out, checked, read from a checkpoint and addressed."""

from tilestep.moe.weights.expert_weights import ExpertWeights
from tilestep.moe.weights.layout import MAX_EXPERTS, MAX_FEATURES, PROJECTIONS

__all__ = ["MAX_EXPERTS", "MAX_FEATURES", "PROJECTIONS", "ExpertWeights"]
