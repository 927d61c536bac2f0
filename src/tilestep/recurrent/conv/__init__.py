"""Causal conv1d over packed sequences, with a state cache."""
