"""The conv kernels for Ascend NPUs."""
