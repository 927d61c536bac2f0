"""The slot kernel for NVIDIA and AMD GPUs."""
