"""What lies between a gated attention layer's projection and its attention."""
