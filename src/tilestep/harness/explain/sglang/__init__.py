"""What the plugin would do in SGLang."""
