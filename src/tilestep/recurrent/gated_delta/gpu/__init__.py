"""The gated delta rule's kernels for NVIDIA and AMD GPUs."""
