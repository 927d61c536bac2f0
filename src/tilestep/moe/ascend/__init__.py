"""The MoE kernels for Ascend NPUs."""
