"""Block tables and slot mapping for a paged KV cache."""
