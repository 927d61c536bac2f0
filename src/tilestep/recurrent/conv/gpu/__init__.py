"""The conv kernels for NVIDIA and AMD GPUs."""
