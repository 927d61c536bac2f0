"""What `serve-bench` does differently for SGLang."""
