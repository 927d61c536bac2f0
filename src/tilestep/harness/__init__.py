"""Checking, timing and tuning the operators on this machine."""
