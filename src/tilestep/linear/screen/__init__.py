"""A model's head from half of its bytes, with its largest logits exact."""
