"""Multiplying by a matrix of any format. The experts and the dense projections share this."""
