"""The residual add, the norm and the dense projections between a layer's mixers and its experts."""
