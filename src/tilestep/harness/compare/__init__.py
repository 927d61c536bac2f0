"""`tilestep compare`: a transformers model as it is, and patched."""
