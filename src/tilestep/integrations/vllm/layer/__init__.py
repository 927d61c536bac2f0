"""The `layer` part: the residual adds, norms and projections around a decoder layer's mixer and experts."""
