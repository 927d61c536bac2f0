"""The slot kernel for Ascend NPUs."""
