"""What every engine's adapters do: find a seam, check its signature, install, count, and hand calls back."""
