"""Attention for the few new tokens of a decode step, over a paged cache."""
