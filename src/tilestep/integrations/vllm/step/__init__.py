"""The `step` part: what vLLM launches around the model in a decode step, replayed from CUDA graphs."""
