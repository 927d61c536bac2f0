"""These MoE kernels and stages are for Ascend NPUs."""
