"""Ranks communicate through process groups, and through memory that they share."""
