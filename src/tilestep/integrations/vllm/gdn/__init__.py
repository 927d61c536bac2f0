"""The `gdn` part: everything between a Qwen delta-rule layer's input projections and its output projection."""
