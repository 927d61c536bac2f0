"""Adapters for inference engines. Each is imported only on request."""
