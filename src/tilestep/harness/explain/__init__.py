"""What the plugin would serve of a model, from its config.json alone."""
