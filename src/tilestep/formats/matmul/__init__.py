"""Multiplying by a matrix of any format on a GPU. The experts and the dense projections share this."""
