"""The MoE kernels that run on both GPUs and Ascend NPUs."""
