"""This package is the fused mixture of experts: its router, its experts, and expert parallelism."""
