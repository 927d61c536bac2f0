"""These are FUSED_MC2's own kernels, which only NVIDIA GPUs run."""
