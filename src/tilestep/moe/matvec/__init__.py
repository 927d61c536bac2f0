"""These are the kernels and tiles of `regimes/matvec.py`."""
