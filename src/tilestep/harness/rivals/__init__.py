"""What each case is timed against: its limit, plain PyTorch, and the peers that are installed."""
