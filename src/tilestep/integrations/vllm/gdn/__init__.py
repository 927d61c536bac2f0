"""vLLM's Qwen delta-rule layer: everything between its input projections and its output projection."""
