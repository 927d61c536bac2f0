"""These MoE kernels run on both GPUs and Ascend NPUs."""
