"""A MoE block together with the residual add and the norm before it."""
