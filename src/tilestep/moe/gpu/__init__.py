"""The MoE kernels for NVIDIA and AMD GPUs."""
