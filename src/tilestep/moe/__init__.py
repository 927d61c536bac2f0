"""Fused mixture of experts, in W8A8 or in the activations' own dtype."""
