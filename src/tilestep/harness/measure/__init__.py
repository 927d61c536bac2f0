"""Timing and tuning cases, in this process or in child processes."""
