"""What the operators cost in a step of a whole model, from its config.json alone."""
