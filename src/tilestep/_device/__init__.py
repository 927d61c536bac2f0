"""Jitted steps that the kernels of every family use."""
