"""This package lays out a layer's expert weights, checks them, reads them from a checkpoint and addresses them."""

from tilestep.moe.weights.expert_weights import ExpertWeights
from tilestep.moe.weights.layout import MAX_EXPERTS, MAX_FEATURES, PROJECTIONS

__all__ = ["MAX_EXPERTS", "MAX_FEATURES", "PROJECTIONS", "ExpertWeights"]
