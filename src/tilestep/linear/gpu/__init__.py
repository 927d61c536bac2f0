"""The norm and the projections on NVIDIA and AMD GPUs."""
