"""What the conv and the delta rule share: a batch of sequences and their state lines."""
