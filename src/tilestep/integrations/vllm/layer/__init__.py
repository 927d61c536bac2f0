"""vLLM's Qwen decoder layers: the residual adds, norms and projections around the mixers and the experts."""
