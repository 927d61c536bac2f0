"""These MoE kernels and stages are for NVIDIA and AMD GPUs."""
